# The index from the work tree (TREE) and Arctic's (ARCTIC) in one program, built with the same flags.
cmake_minimum_required(VERSION 3.20)
project(index CXX)

add_executable(index index.cpp "${TREE}/common/suffix-tree.cpp" "${ARCTIC}/suffix_tree.cc")
target_include_directories(index PRIVATE "${TREE}/common" "${ARCTIC}")
target_compile_features(index PRIVATE cxx_std_20)
