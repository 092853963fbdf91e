find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(MPI COMPONENTS C QUIET)

# Parsing and printing need no speed, and their libraries are slow to optimise.
set_source_files_properties(bench/options.cpp bench/report.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The benchmark opens Braid as it opens any other libnccl, so that neither library's symbols can bind to the other's.
file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp)
list(FILTER bench_sources EXCLUDE REGEX "/(gpu_workspace|local_ranks|made_up_job|mpi_main).cpp$")
add_library(braid_bench STATIC ${bench_sources})
target_include_directories(braid_bench PUBLIC .)
target_link_libraries(braid_bench PUBLIC braid_core CLI11::CLI11 PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
add_dependencies(braid_bench nccl)

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp status/*.cpp topology/*.cpp tune/*.cpp)
add_executable(braid ${command_sources} bench/local_ranks.cpp bench/made_up_job.cpp)
target_compile_options(braid PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
set_source_files_properties(bench/gpu_workspace.cpp bench/made_up_job.cpp tune/fit.cpp tune/least_squares.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(braid PRIVATE braid_bench braid_control braid_topology nlohmann_json::nlohmann_json)
if(BRAID_HAS_CUDA)
  target_sources(braid PRIVATE bench/gpu_workspace.cpp bench/small_kernel.cu)
  target_link_libraries(braid PRIVATE CUDA::cudart_static)
  add_subdirectory(virtual_gpus)

  # The library that `braid run --zero-copy` preloads.
  add_library(braid_zero_copy SHARED zero_copy/allocator.cpp)
  target_compile_definitions(braid_zero_copy PRIVATE BRAID_NO_CUDA_HEADERS)
  target_link_libraries(braid_zero_copy PRIVATE nccl ${CMAKE_DL_LIBS})
  add_dependencies(braid braid_zero_copy)
endif()

if(MPI_C_FOUND)
  add_executable(braid-bench-mpi bench/mpi_main.cpp)
  target_link_libraries(braid-bench-mpi PRIVATE braid_bench MPI::MPI_C)
  target_compile_definitions(braid-bench-mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
endif()
