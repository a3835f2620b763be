// Preloaded into a test's server, this keeps compiled OpenCL programs in the folder KERNEL_CACHE. The CPU device needs
// minutes for some of them, and SYCL's own cache crashes on ggml-sycl.

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

namespace {

using handle = void *;

constexpr unsigned CONTEXT_DEVICES = 0x1081, PROGRAM_BINARY_SIZES = 0x1165, PROGRAM_BINARIES = 0x1166;

std::map<handle, std::string> to_save;  // the file of each program that the cache lacks

template <typename Result, typename... Arguments> Result opencl(const char * name, Arguments... arguments) {
    static handle library = dlopen("libOpenCL.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

}  // namespace

extern "C" handle clCreateProgramWithIL(handle context, const char * code, size_t size, int * error) {
    const auto path = std::string(getenv("KERNEL_CACHE")) + "/" + std::to_string(std::hash<std::string>()({ code, size }));

    std::ifstream file(path, std::ios::binary);
    if (!file) {
        const auto program = opencl<handle>("clCreateProgramWithIL", context, code, size, error);
        to_save[program]   = path;
        return program;
    }

    const std::string binary(std::istreambuf_iterator<char>(file), {});
    const char *      bytes  = binary.data();
    const size_t      length = binary.size();

    handle device;
    opencl<int>("clGetContextInfo", context, CONTEXT_DEVICES, sizeof(device), &device, nullptr);
    return opencl<handle>("clCreateProgramWithBinary", context, 1, &device, &length, &bytes, nullptr, error);
}

extern "C" int clBuildProgram(handle program, unsigned count, handle devices, const char * options, handle notify, handle data) {
    const int error = opencl<int>("clBuildProgram", program, count, devices, options, notify, data);

    if (const auto entry = to_save.extract(program); entry && error == 0) {
        size_t length = 0;
        opencl<int>("clGetProgramInfo", program, PROGRAM_BINARY_SIZES, sizeof(length), &length, nullptr);

        std::string binary(length, '\0');
        char *      bytes = binary.data();
        opencl<int>("clGetProgramInfo", program, PROGRAM_BINARIES, sizeof(bytes), &bytes, nullptr);
        std::ofstream(entry.mapped() + ".new", std::ios::binary) << binary;
        std::filesystem::rename(entry.mapped() + ".new", entry.mapped());
    }
    return error;
}
