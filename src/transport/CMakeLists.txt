target_sources(braid_core PRIVATE transport/arena_layout.cpp transport/link_table.cpp transport/slot_sizes.cpp)
target_sources(nccl PRIVATE transport/shared_memory_transport.cpp)
