# What has no state of its own, so that the command and the unit tests can link it too.
file(GLOB core_sources CONFIGURE_DEPENDS algorithm/*.cpp base/*.cpp base/settings/*.cpp plan/*.cpp)
add_library(braid_core STATIC ${core_sources} executor/cpu/copies.cpp executor/cpu/float_sums.cpp
                              executor/cpu/slot_writer.cpp executor/cpu/vector_code.cpp)
target_include_directories(braid_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(braid_core SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(braid_core PUBLIC Threads::Threads)

# Only the tests link it.
file(GLOB verifier_sources CONFIGURE_DEPENDS algorithm/verifier/*.cpp)
add_library(braid_verifier STATIC EXCLUDE_FROM_ALL ${verifier_sources})
target_link_libraries(braid_verifier PUBLIC braid_core)

# No call runs through this code, and higher levels of optimisation would mostly lengthen the build.
file(GLOB control_sources CONFIGURE_DEPENDS bootstrap/*.cpp comm/health/*.cpp comm/init/*.cpp)
add_library(braid_control STATIC ${control_sources})
target_link_libraries(braid_control PUBLIC braid_topology ${CMAKE_DL_LIBS})
target_include_directories(braid_control SYSTEM PRIVATE ${OPENSSL_INCLUDE_DIR})
target_compile_options(braid_control PRIVATE $<$<CONFIG:Release>:-O1>)

file(GLOB library_sources CONFIGURE_DEPENDS api/*.cpp comm/*.cpp comm/async/*.cpp executor/cpu/*.cpp
     executor/put_sender.cpp)
list(FILTER library_sources EXCLUDE REGEX "/cpu/(copies|float_sums|slot_writer|vector_code).cpp$")
add_library(nccl SHARED ${library_sources})
target_link_libraries(nccl PRIVATE braid_control)
target_include_directories(nccl PUBLIC ${PROJECT_SOURCE_DIR}/include)
set_target_properties(nccl PROPERTIES SOVERSION 2 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# nodelete: a thread of ours may outlive dlclose.
target_link_options(nccl PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map
                                 LINKER:-z,nodelete LINKER:-z,defs LINKER:-Bsymbolic)

include(topology/CMakeLists.txt)
include(transport/CMakeLists.txt)

if(BRAID_HAS_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS driver/*.cpp memory/*.cpp executor/cuda/*.cpp executor/cuda/*.cu transport/cuda/*.cpp)
  target_sources(nccl PRIVATE ${cuda_sources})
  # tests/simulated links all the other object files.
  set_source_files_properties(driver/load_driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(nccl PRIVATE CUDA::cudart_static)
  target_include_directories(braid_control SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})  # For NVTX.
else()
  target_sources(nccl PRIVATE executor/no_cuda.cpp)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Vector loops for the remainders would double a long compile, for the last few elements of a call.
  set_source_files_properties(executor/cpu/vector_code.cpp PROPERTIES COMPILE_OPTIONS --param=vect-epilogues-nomask=0)
endif()
