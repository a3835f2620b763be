"""What ggml-sycl writes to the log on machines with cards."""

B70 = "Intel(R) Arc(TM) Pro B70 Graphics"


def sycl_log(*kinds, offloaded=6, tensor_split=False):
    """A log in the formats of ggml-sycl.cpp and llama.cpp at b10488 and f5e6915c2."""
    if tensor_split:
        lines = [f"0.01.1 I load: - device {index}: SYCL{index} ({B70})" for index in range(len(kinds))]
        used = ["Meta() (Meta())"]
    else:
        lines, used = [], [f"SYCL{index} ({B70})" for index in range(len(kinds))]
    lines += [f"0.01.2 I load: using device {device} (unknown id) - 32656 MiB free" for device in used]
    for index, kind in enumerate(kinds):
        if kind == "opencl:gpu":
            lines.append(f"SYCL GPU device {index} does not use Level Zero backend, disabling Level Zero memory API")
        if kind:
            lines.append(f"0.01.3 I |{index:2d}|{f'[{kind}:{index}]':>19}|{'Intel Arc Pro B70 Graphics':>39}|   20.2|")
    return "\r\n".join([*lines, f"0.01.4 I load_tensors: offloaded {offloaded}/6 layers to GPU"])
