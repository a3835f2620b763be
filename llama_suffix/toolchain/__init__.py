"""What a build needs from the machine: profiles, compilers, CMake and run-time libraries."""
