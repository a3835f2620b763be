// The real vswhere asks a COM server that only Visual Studio's installer brings. This one prints a prepared answer.

#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char * answer = getenv("VSWHERE_ANSWER");
    return puts(answer ? answer : "[]") < 0;
}
