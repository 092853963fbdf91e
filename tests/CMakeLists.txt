find_package(GTest REQUIRED)
include(GoogleTest)

# The pure parts, from inside.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources} support/numbers.cpp)
target_include_directories(unit_tests PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(unit_tests PRIVATE braid_core braid_verifier)

# The library, through its C ABI alone, on CPUs and on the GPU.
file(GLOB api_sources CONFIGURE_DEPENDS api/*.cpp support/*.cpp)
add_executable(api_tests ${api_sources})
target_link_libraries(api_tests PRIVATE nccl Threads::Threads)
target_include_directories(api_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)  # For the declarations of the device API.
if(BRAID_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS api/cuda/*.cpp api/cuda/*.cu)
  target_sources(api_tests PRIVATE ${cuda_sources})
  target_link_libraries(api_tests PRIVATE CUDA::cudart_static)
endif()

set(sanitized 0)
if(BRAID_SANITIZE)
  set(sanitized 1)
endif()
# A further argument is a filter for the tests that must run alone.
function(add_test_program program)
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${program} PRIVATE GTest::gtest_main GTest::gmock)
  target_compile_definitions(${program} PRIVATE BRAID_SANITIZED=${sanitized})
  target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O1>)  # GoogleTest is slow to optimise.
  target_precompile_headers(${program} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<gmock/gmock.h$<ANGLE-R>>")
  set(options NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 900)
  gtest_discover_tests(${program} TEST_FILTER "-${ARGN}" ${options})
  if(ARGN)
    gtest_discover_tests(${program} TEST_FILTER "${ARGN}" ${options} RUN_SERIAL ON)
  endif()
endfunction()
add_test_program(unit_tests)
# Each of these keeps some seventy processes busy. Beside another, a rank can be kept waiting until its peers have left.
add_test_program(api_tests SetupDeath.*)

find_package(Python3 COMPONENTS Interpreter REQUIRED)
if(NOT BRAID_SANITIZE)
  add_test(NAME Command COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/command_test.py)
  set_tests_properties(Command PROPERTIES ENVIRONMENT BRAID_TEST_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
  add_library(faulty_library MODULE command/faulty_library.cpp)
  target_include_directories(faulty_library PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(faulty_library PRIVATE -Wl,--no-as-needed nccl ${CMAKE_DL_LIBS})
endif()

# An area with programs or scripts of its own has a folder that says how to build them.
file(GLOB areas CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(area ${areas})
  cmake_path(GET area PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

# No other unit test shares memory between threads.
if(BRAID_SANITIZE STREQUAL thread)
  set_target_properties(unit_tests PROPERTIES SOURCES "unit/enqueue_lock_test.cpp;unit/life_cycle_test.cpp")
endif()
