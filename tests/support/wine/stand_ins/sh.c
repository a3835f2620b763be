// Git starts its own helpers through a shell: sh -c "git-upload-pack 'folder'". This one knows only that form.

#include <stdio.h>
#include <string.h>
#include <windows.h>

int main(int argc, char ** argv) {
    static char line[32768];
    if (argc < 3 || strcmp(argv[1], "-c") != 0 || strncmp(argv[2], "git-", 4) != 0) {
        fputs("sh: this stand-in runs only git's helpers\n", stderr);
        return 127;
    }
    snprintf(line, sizeof line, "git %s", argv[2] + 4);
    for (char * quote = line; (quote = strchr(quote, '\''));) {
        *quote = '"';
    }

    STARTUPINFOA startup = {
        .cb         = sizeof startup,
        .dwFlags    = STARTF_USESTDHANDLES,
        .hStdInput  = GetStdHandle(STD_INPUT_HANDLE),
        .hStdOutput = GetStdHandle(STD_OUTPUT_HANDLE),
        .hStdError  = GetStdHandle(STD_ERROR_HANDLE),
    };
    PROCESS_INFORMATION helper;
    DWORD               code = 127;
    if (CreateProcessA(NULL, line, NULL, NULL, TRUE, 0, NULL, NULL, &startup, &helper)) {
        WaitForSingleObject(helper.hProcess, INFINITE);
        GetExitCodeProcess(helper.hProcess, &code);
    }
    return (int) code;
}
