find_package(GTest REQUIRED)
include(GoogleTest)

# The pure parts, from inside.
add_executable(unit_tests
  unit/element_test.cpp
  unit/plan_test.cpp
  unit/protocol_test.cpp
  unit/verifier_test.cpp
  support/numbers.cpp)
target_link_libraries(unit_tests PRIVATE braid_core)

# The library, through its C ABI alone, on CPUs and on the GPU.
add_executable(api_tests
  api/arguments_test.cpp
  api/bootstrap_test.cpp
  api/failure_test.cpp
  api/life_cycle_test.cpp
  api/numbers_test.cpp
  api/operations_test.cpp
  api/settings_test.cpp
  api/transfer_test.cpp
  support/job.cpp
  support/memory.cpp
  support/numbers.cpp
  support/operation.cpp)
target_link_libraries(api_tests PRIVATE nccl Threads::Threads)
if(BRAID_HAS_CUDA)
  target_sources(api_tests PRIVATE api/stream_test.cpp)
  target_link_libraries(api_tests PRIVATE CUDA::cudart_static)
endif()

set(sanitized 0)
if(BRAID_SANITIZE)
  set(sanitized 1)
endif()
foreach(program unit_tests api_tests)
  target_include_directories(${program} PRIVATE .)
  target_link_libraries(${program} PRIVATE GTest::gtest_main GTest::gmock)
  target_compile_definitions(${program} PRIVATE BRAID_SANITIZED=${sanitized})
  target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O1>)  # GoogleTest is slow to optimise.
  target_precompile_headers(${program} PRIVATE <gmock/gmock.h>)
  gtest_discover_tests(${program} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 900)
endforeach()

find_package(Python3 COMPONENTS Interpreter REQUIRED)
if(NOT BRAID_SANITIZE)
  add_test(NAME Command COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/command_test.py)
  set_tests_properties(Command PROPERTIES ENVIRONMENT BRAID_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
  add_library(faulty_library MODULE support/faulty_library.cpp)
  target_include_directories(faulty_library PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(faulty_library PRIVATE -Wl,--no-as-needed nccl ${CMAKE_DL_LIBS})
endif()
