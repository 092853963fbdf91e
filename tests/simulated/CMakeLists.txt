if(NOT BRAID_HAS_CUDA)
  return()
endif()

set(BRAID_SIMULATED_ARCH 900 CACHE STRING "The __CUDA_ARCH__ as which the simulated GPU's kernels are compiled")
add_compile_definitions(BRAID_SIMULATED_ARCH=${BRAID_SIMULATED_ARCH})

# The library's kernels and the tests' own, as C++ for the simulated GPU. Each file is compiled alone.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.cu kernels/*.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(simulated_kernels OBJECT ${kernel_sources})
target_compile_definitions(simulated_kernels PRIVATE BRAID_DELAYS_LINKS)
target_include_directories(simulated_kernels PRIVATE gpu/stand_ins ..)
target_link_libraries(simulated_kernels PRIVATE braid_core CUDA::toolkit)
# The warnings and clang-tidy take these files as CUDA.
set_target_properties(simulated_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(simulated_kernels PRIVATE -include simulated/gpu/builtins.hpp -O1 -w -fno-strict-aliasing
                                                 -fvisibility=hidden)

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cpp)
add_library(simulated_gpu OBJECT ${gpu_sources})
target_include_directories(simulated_gpu PRIVATE ..)
target_link_libraries(simulated_gpu PRIVATE braid_core CUDA::toolkit)
target_compile_options(simulated_gpu PRIVATE -O2 -fvisibility=hidden)
# A caller that saw the switch's code would take the registers that it does not name to be preserved.
set_source_files_properties(gpu/fiber.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# For runs over a real GPU: the library's loader of CUDA under another name, and NVLS without multicast.
add_library(real_gpu OBJECT ${PROJECT_SOURCE_DIR}/src/driver/load_driver.cpp real_gpu/nvls_stand_ins.cu)
target_include_directories(real_gpu PRIVATE real_gpu/stand_ins ..)
target_link_libraries(real_gpu PRIVATE braid_core CUDA::toolkit)
target_compile_definitions(real_gpu PRIVATE loadDriver=loadRealDriver)

# The library's own object files, with the simulated driver in place of the one that loads CUDA.
file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp)
add_library(nccl_simulated SHARED ${driver_sources} "$<FILTER:$<TARGET_OBJECTS:nccl>,EXCLUDE,/load_driver\\.cpp\\.o$>")
target_include_directories(nccl_simulated PUBLIC ..)
target_link_libraries(nccl_simulated PRIVATE simulated_kernels simulated_gpu real_gpu braid_plugins braid_control
                                             CUDA::cudart_static)
target_link_options(nccl_simulated PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                           LINKER:-z,nodelete LINKER:-z,defs LINKER:-Bsymbolic)
target_compile_options(nccl_simulated PRIVATE -O0)

# A program that links this has its own CUDA calls simulated too.
add_library(simulated_runtime OBJECT runtime/cuda_runtime.cpp)
target_link_libraries(simulated_runtime PUBLIC nccl_simulated braid_core CUDA::cudart_static)
target_link_options(simulated_runtime INTERFACE LINKER:--allow-multiple-definition)
target_compile_options(simulated_runtime PRIVATE -O0)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(simulated_tests ${test_sources} ../support/job.cpp ../support/memory.cpp ../support/numbers.cpp
                               ../support/normed_sum.cpp ../support/operation.cpp)
target_link_libraries(simulated_tests PRIVATE simulated_runtime braid_topology)
add_dependencies(simulated_tests fake_nvml nccl-net-strict12)
add_test_program(simulated_tests)
target_compile_options(simulated_tests PRIVATE -O0)

# The tests of the C ABI, as they were compiled for a real GPU.
add_executable(simulated_api_tests $<TARGET_OBJECTS:api_tests>)
target_link_libraries(simulated_api_tests PRIVATE simulated_runtime GTest::gtest_main GTest::gmock)
set_target_properties(simulated_api_tests PROPERTIES LINKER_LANGUAGE CXX)
# Those that are quick there. Few multiprocessors keep the grids small.
set(quick ContextGpu.* ForeignMemoryGpu.Virtual* Transfers.LongOnes*/Gpu
          ReplayFailureGpu.* StreamsGpu.ACall* StreamsGpu.AGroup* StreamsGpu.KernelsNumber* StreamsGpu.Ranks*
          RegistrationGpu.ABuffer* RegistrationGpu.AW* RegistrationGpu.OneThread* RegistrationGpu.Unequal*
          Failure.Abort*/Gpu Failure.APeer*/Gpu Failure.Unequal*/Gpu
          GroupOrder.ASum*/Gpu GroupOrder.Fused*/Gpu Numbers.Any*/Gpu Numbers.Each*/Gpu Operations.EveryType*/Gpu
          OneSided.*/Gpu OneSidedGraphGpu.* WindowRegistration.*/Gpu
          Transfers.AGroupProgresses*/Gpu Transfers.Exchanges*/Gpu)
list(JOIN quick : quick)
add_test(NAME SimulatedApi COMMAND simulated_api_tests --gtest_filter=${quick})
set(machine SIMULATED_CUDA_MACHINE=${CMAKE_CURRENT_SOURCE_DIR}/four_gpus.xml SIMULATED_CUDA_KERNELS=run
            SIMULATED_CUDA_MULTIPROCESSORS=5 CUDA_VISIBLE_DEVICES=0,1,2,3 BRAID_NVML_LIBRARY=none BRAID_TEST_NEEDS_GPU=1
            NCCL_SOCKET_IFNAME=lo)
set_tests_properties(SimulatedApi PROPERTIES TIMEOUT 900 ENVIRONMENT "${machine}")

# The differential test's random GPU jobs, whose ranks all share one GPU.
add_executable(simulated_differential $<TARGET_OBJECTS:differential>)
target_link_libraries(simulated_differential PRIVATE simulated_runtime Threads::Threads)
set_target_properties(simulated_differential PROPERTIES LINKER_LANGUAGE CXX)
add_test(NAME SimulatedDifferential COMMAND simulated_differential --device gpu --jobs 20 --without large --patience 120)
list(APPEND machine SIMULATED_CUDA_MULTIPROCESSORS=132 SIMULATED_CUDA_FAULTS=mps CUDA_VISIBLE_DEVICES=0)
set_tests_properties(SimulatedDifferential PROPERTIES TIMEOUT 900 ENVIRONMENT "${machine}")
