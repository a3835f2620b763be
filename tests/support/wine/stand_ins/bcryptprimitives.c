// Rust's standard library, and so pydantic and tiktoken, import this function, which Wine has only from 8.14 on.

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE * data, SIZE_T size) {
    return RtlGenRandom(data, (ULONG) size);
}
