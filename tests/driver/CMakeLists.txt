# The library's loader of CUDA, with a stand-in for the one function through which it asks the driver.
if(NOT BRAID_HAS_CUDA)
  return()
endif()

add_executable(driver_tests entry_points_test.cpp ${PROJECT_SOURCE_DIR}/src/driver/load_driver.cpp)
target_link_libraries(driver_tests PRIVATE braid_core CUDA::cudart_static)
target_link_options(driver_tests PRIVATE LINKER:--wrap=cudaGetDriverEntryPointByVersion)
add_test_program(driver_tests)
