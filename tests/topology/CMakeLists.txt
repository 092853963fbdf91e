add_library(fake_nvml MODULE fake_nvml.cpp)
target_include_directories(fake_nvml PRIVATE .. ${PROJECT_SOURCE_DIR}/src)

add_executable(topology_tests discovery_test.cpp exercise.cpp planning_test.cpp)
target_link_libraries(topology_tests PRIVATE braid_topology)
target_compile_definitions(topology_tests PRIVATE FAKE_NVML="$<TARGET_FILE:fake_nvml>"
                                                  SAMPLE_TOPOLOGY="${CMAKE_CURRENT_SOURCE_DIR}/sample.xml")
target_compile_options(topology_tests PRIVATE -O0)
add_dependencies(topology_tests fake_nvml)
add_test_program(topology_tests)

# With Clang, and BRAID_SANITIZE=address,undefined,fuzzer-no-link.
if(BRAID_SANITIZE MATCHES fuzzer)
  add_executable(topology_fuzzer exercise.cpp)
  target_include_directories(topology_fuzzer PRIVATE ..)
  target_link_libraries(topology_fuzzer PRIVATE braid_topology -fsanitize=fuzzer)
endif()

if(NOT BRAID_SANITIZE)
  add_test(NAME TopologyCommands COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/commands_test.py)
  add_test(NAME TopologyTraffic COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/traffic_test.py)
  set_tests_properties(TopologyCommands TopologyTraffic
                       PROPERTIES ENVIRONMENT "BRAID_TEST_BUILD=${PROJECT_BINARY_DIR};BRAID_DEVICE=cpu" TIMEOUT 600)
endif()
