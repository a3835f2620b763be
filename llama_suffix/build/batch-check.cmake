# Included after llama.cpp's project(), to add the smoke test's checker to its build.
set(BATCH_CHECK_SOURCE "${CMAKE_CURRENT_LIST_DIR}/batch-check.cpp")

function(add_batch_check)
    add_executable(batch-check EXCLUDE_FROM_ALL "${BATCH_CHECK_SOURCE}")
    target_compile_features(batch-check PRIVATE cxx_std_17)
    target_link_libraries(batch-check PRIVATE llama)
endfunction()

cmake_language(DEFER CALL add_batch_check)
