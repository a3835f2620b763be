"""The CMake options that every build of llama.cpp starts from."""

from llama_suffix.core.settings import CMakeOptions, CMakeValue, Pin

_COMMON: dict[str, CMakeValue] = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": True,
    "GGML_BACKEND_DL": True,
    "GGML_NATIVE": False,  # some virtual machines advertise AMX and then kill the server
    "LLAMA_OPENSSL": False,  # a stage turns it on; the checks of a rebase have no use for it
    # Upstream's build would run npm or ask the network every time. A stage is given a finished UI instead.
    "LLAMA_BUILD_UI": False,
    "LLAMA_USE_PREBUILT_UI": False,
    # ggml would put HEAD's hash into most objects, and every commit would recompile them.
    "GIT_EXE": False,
    "GGML_CCACHE": False,  # the toolchain chooses the launcher
    # Libraries are looked for beside the server, never in the build folder or the toolchain.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": True,
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
}


def llama_options(pin: Pin) -> CMakeOptions:
    return _COMMON | {"LLAMA_BUILD_NUMBER": pin.number, "LLAMA_BUILD_COMMIT": (pin.commit or "unknown")[:7]}
