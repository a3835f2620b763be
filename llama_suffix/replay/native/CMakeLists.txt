# The replay program: the drafter's own sources from the work tree (TREE), with nothing of libllama.
cmake_minimum_required(VERSION 3.20)
project(replay CXX)

find_package(Threads REQUIRED)

set(upstream "${TREE}/common/speculative.cpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${upstream}")
file(READ "${upstream}" speculative)
set(structs "")
foreach(opening "struct common_speculative_impl {" "struct common_speculative_impl_ngram_mod ")
    string(FIND "${speculative}" "\n${opening}" begin)
    if (begin EQUAL -1)
        message(FATAL_ERROR "${upstream} no longer has '${opening}'")
    endif()
    string(SUBSTRING "${speculative}" ${begin} -1 rest)
    string(FIND "${rest}" "\n};" length)
    string(SUBSTRING "${rest}" 0 ${length} body)
    string(APPEND structs "${body}\n};\n")
endforeach()
file(CONFIGURE OUTPUT upstream-ngram-mod.inc CONTENT "@structs@" @ONLY)

file(GLOB drafter CONFIGURE_DEPENDS "${TREE}/common/suffix-*.cpp" "${TREE}/common/draft-head-rows.cpp")
list(FILTER drafter EXCLUDE REGEX "suffix-(adapter|scratch)[.]cpp$")  # these need libllama
add_executable(replay replay.cpp ngram-mod-drafter.cpp suffix.cpp "${TREE}/common/ngram-mod.cpp" ${drafter})
target_include_directories(replay PRIVATE
    "${CMAKE_BINARY_DIR}" "${TREE}/common" "${TREE}/vendor" "${TREE}/include" "${TREE}/ggml/include")
target_compile_features(replay PRIVATE cxx_std_17)
target_link_libraries(replay PRIVATE Threads::Threads)
