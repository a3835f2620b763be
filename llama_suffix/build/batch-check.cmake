# Included after llama.cpp's project(), to add the smoke test's checker to its build.
# A copy is compiled, since ccache keys on paths in the work folder.
set(BATCH_CHECK_SOURCE "${CMAKE_BINARY_DIR}/CMakeFiles/batch-check.cpp")
configure_file("${CMAKE_CURRENT_LIST_DIR}/batch-check.cpp" "${BATCH_CHECK_SOURCE}" COPYONLY)

function(add_batch_check)
    add_executable(batch-check EXCLUDE_FROM_ALL "${BATCH_CHECK_SOURCE}")
    target_compile_features(batch-check PRIVATE cxx_std_17)
    target_link_libraries(batch-check PRIVATE llama)
endfunction()

cmake_language(DEFER CALL add_batch_check)
