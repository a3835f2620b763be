# Included after upstream's project() to turn its build into a quick check of the series.
#   SUFFIX_TOUCHED  sources that are only parsed, with their real flags
#   SUFFIX_NEW      new sources, compiled into a library of their own
#   SUFFIX_TESTS    new tests, linked against that library alone
include_guard(GLOBAL)

function(suffix_parse_only_below parent)
    get_property(folders DIRECTORY "${parent}" PROPERTY SUBDIRECTORIES)
    foreach(folder IN LISTS folders)
        foreach(source IN LISTS SUFFIX_TOUCHED)
            set(source SOURCE "${CMAKE_SOURCE_DIR}/${source}" DIRECTORY "${folder}")
            set_property(${source} APPEND PROPERTY COMPILE_OPTIONS "$<IF:$<BOOL:${MSVC}>,/Zs,-fsyntax-only>")
            set_property(${source} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
        endforeach()
        suffix_parse_only_below("${folder}")
    endforeach()
endfunction()

function(suffix_add_check)
    suffix_parse_only_below("${CMAKE_SOURCE_DIR}")
    find_package(Threads REQUIRED)

    add_library(suffix-flags INTERFACE)
    target_include_directories(suffix-flags INTERFACE common vendor include ggml/include)
    target_compile_features(suffix-flags INTERFACE cxx_std_17)
    target_link_libraries(suffix-flags INTERFACE Threads::Threads)
    if (SUFFIX_NEW)
        add_library(suffix-new STATIC ${SUFFIX_NEW})
        target_link_libraries(suffix-new PRIVATE suffix-flags)
    endif()

    add_custom_target(suffix-check)
    foreach(source IN LISTS SUFFIX_TESTS)
        get_filename_component(name "${source}" NAME_WE)
        add_executable(check-${name} "${source}")
        target_link_libraries(check-${name} PRIVATE suffix-flags $<TARGET_NAME_IF_EXISTS:suffix-new>)
        set_target_properties(check-${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/check")
        add_dependencies(suffix-check check-${name})
    endforeach()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL suffix_add_check)
