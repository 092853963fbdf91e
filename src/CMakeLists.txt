# What has no state of its own, so that the command and the unit tests can link it too.
add_library(braid_core STATIC
  algorithm/verifier.cpp
  algorithm/wiring.cpp
  base/error.cpp
  base/log.cpp
  base/settings.cpp
  base/shared_memory.cpp
  base/system.cpp
  base/text.cpp
  executor/cpu/vector_code.cpp
  plan/cost_model.cpp
  plan/gpu_sharing.cpp
  plan/menu.cpp
  plan/planner.cpp
  plan/task.cpp
  transport/arena_layout.cpp
  transport/link_table.cpp
  transport/slot_sizes.cpp)
target_include_directories(braid_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(braid_core SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(braid_core PUBLIC Threads::Threads)

add_library(nccl SHARED
  api/config.cpp
  api/guard.cpp
  api/life_cycle.cpp
  api/memory.cpp
  api/operations.cpp
  api/queries.cpp
  api/unsupported.cpp
  bootstrap/control_ring.cpp
  bootstrap/descriptor_exchange.cpp
  bootstrap/gate.cpp
  bootstrap/rendezvous.cpp
  bootstrap/socket.cpp
  comm/communicator.cpp
  comm/config.cpp
  comm/connect.cpp
  comm/group.cpp
  comm/health.cpp
  comm/rank_facts.cpp
  comm/setup.cpp
  executor/cpu/cpu_executor.cpp
  executor/cpu/stepper.cpp
  transport/shared_memory_transport.cpp)
target_link_libraries(nccl PRIVATE braid_core)
target_include_directories(nccl PUBLIC ${PROJECT_SOURCE_DIR}/include)
set_target_properties(nccl PROPERTIES SOVERSION 2 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# nodelete: a thread of ours may outlive dlclose.
target_link_options(nccl PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map
                                 LINKER:-z,nodelete LINKER:-z,defs LINKER:-Bsymbolic)

if(BRAID_HAS_CUDA)
  target_sources(nccl PRIVATE
    executor/cuda/collective_ll.cu
    executor/cuda/collective_ll128.cu
    executor/cuda/collective_simple.cu
    executor/cuda/cuda_executor.cpp
    executor/cuda/gpu.cpp
    executor/cuda/launches.cpp
    executor/cuda/resources.cpp
    executor/cuda/runtime.cpp
    executor/cuda/short_ll.cu
    executor/cuda/short_ll128.cu
    executor/cuda/stream_order.cpp
    executor/cuda/tiny_kernel.cu
    executor/cuda/transfer_kernel.cu
    transport/cuda/driver.cpp
    transport/cuda/gpu_memory.cpp
    transport/cuda/gpu_transports.cpp)
  target_link_libraries(nccl PRIVATE CUDA::cudart_static)
else()
  target_sources(nccl PRIVATE executor/no_cuda.cpp)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Vector loops for the remainders would double a long compile, for the last few elements of a call.
  set_source_files_properties(executor/cpu/vector_code.cpp PROPERTIES COMPILE_OPTIONS --param=vect-epilogues-nomask=0)
endif()
