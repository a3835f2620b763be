// Preloaded into a test's server, this lets ggml-sycl, which insists on a GPU, run on the OpenCL CPU device.
// Only ggml-sycl is deceived: oneMKL must know the truth, or it would generate code for a real card.

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

static bool is_in_ggml_sycl(void * address) {
    Dl_info caller;
    return dladdr(address, &caller) && strstr(caller.dli_fname, "ggml-sycl");
}

namespace sycl {
inline namespace _V1 {

struct device {
    bool is_gpu() const;
};

// The tests select the CPU device alone, so for everyone else the answer is no.
bool device::is_gpu() const {
    return is_in_ggml_sycl(__builtin_return_address(0));
}

}  // namespace _V1
}  // namespace sycl

// device::get_info<max_compute_units>(), by its symbol, so that this file needs none of SYCL's headers.
#define COMPUTE_UNITS                                                                                                \
    "_ZNK4sycl3_V16device13get_info_implINS0_4info6device17max_compute_unitsEEENS0_6detail11ABINeutralTINS6_19is_" \
    "device_info_descIT_E11return_typeEE4typeEv"

uint32_t compute_units(const sycl::device * device) asm(COMPUTE_UNITS);

// ggml-sycl counts one Xe core for every 16 units, and flash attention divides by that count.
uint32_t compute_units(const sycl::device * device) {
    const uint32_t units = reinterpret_cast<decltype(&compute_units)>(dlsym(RTLD_NEXT, COMPUTE_UNITS))(device);
    return is_in_ggml_sycl(__builtin_return_address(0)) ? std::max(units, 16u) : units;
}
