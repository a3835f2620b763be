# The C++ tests of the work tree (TREE), linked against the drafter's own files alone.
cmake_minimum_required(VERSION 3.20)
project(sanitized CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)

if (NOT WIN32)
    set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -D_GLIBCXX_ASSERTIONS")
    string(APPEND CMAKE_CXX_FLAGS " -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all")
endif()

file(GLOB sources CONFIGURE_DEPENDS "${TREE}/common/suffix-*.cpp" "${TREE}/common/draft-head-rows.cpp")
list(FILTER sources EXCLUDE REGEX "suffix-(adapter|scratch)[.]cpp$")  # these need libllama
add_library(suffix STATIC ${sources})
target_include_directories(suffix PUBLIC "${TREE}/common" "${TREE}/vendor")
target_link_libraries(suffix PUBLIC Threads::Threads)

file(GLOB tests CONFIGURE_DEPENDS "${TREE}/tests/test-suffix-*.cpp" "${TREE}/tests/test-draft-head-rows.cpp")
foreach(source IN LISTS tests)
    get_filename_component(name "${source}" NAME_WE)
    add_executable(${name} "${source}")
    target_link_libraries(${name} PRIVATE suffix)
endforeach()
