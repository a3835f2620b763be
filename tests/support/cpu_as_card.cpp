// Preloaded into a test's server, this lets ggml-sycl, which insists on a GPU, run on the OpenCL CPU device.
// Only ggml-sycl is deceived: oneMKL must know the truth, or it would generate code for a real card.

#include <dlfcn.h>

#include <cstring>

namespace sycl {
inline namespace _V1 {

struct device {
    bool is_gpu() const;
};

bool device::is_gpu() const {
    Dl_info caller;
    // The tests select the CPU device alone, so for everyone else the answer is no.
    return dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "ggml-sycl");
}

}  // namespace _V1
}  // namespace sycl
