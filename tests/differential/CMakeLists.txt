file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(faulty_calls|gpu_workspace)\\.cpp$")
add_executable(differential ${sources} ../support/numbers.cpp)
target_include_directories(differential PRIVATE ..)
target_link_libraries(differential PRIVATE nccl Threads::Threads)
target_compile_options(differential PRIVATE $<$<CONFIG:Release>:-O1>)  # Its time goes to the library and to memcpy.
if(BRAID_HAS_CUDA)
  target_sources(differential PRIVATE gpu_workspace.cpp)
  target_link_libraries(differential PRIVATE CUDA::cudart_static)
endif()

# The seeds are fixed, and the time only cuts their list short on a slow machine.
if(BRAID_SANITIZE)
  add_test(NAME Differential COMMAND differential --jobs 100 --seconds 10 --ranks 18 --without large --patience 120)
else()
  add_test(NAME Differential COMMAND differential --jobs 1000 --seconds 60 --patience 120)

  add_library(faulty_calls MODULE faulty_calls.cpp)
  target_link_libraries(faulty_calls PRIVATE -Wl,--no-as-needed nccl ${CMAKE_DL_LIBS})
  add_test(NAME DifferentialFindsFaults COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/faults_test.py)
  set_tests_properties(DifferentialFindsFaults PROPERTIES ENVIRONMENT BRAID_TEST_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
endif()
set_tests_properties(Differential PROPERTIES TIMEOUT 900)
