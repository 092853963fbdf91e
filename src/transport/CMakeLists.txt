target_sources(braid_core PRIVATE transport/arena_layout.cpp transport/link_table.cpp transport/slot_sizes.cpp
                                  transport/wire_windows.cpp
                                  transport/network/rdma_ports.cpp transport/network/network_links.cpp
                                  transport/network/put_inbox.cpp transport/network/ucx_options.cpp)
target_sources(nccl PRIVATE transport/shared_memory_transport.cpp transport/network/dialer.cpp
                            transport/network/network_proxy.cpp transport/network/proxy_pool.cpp transport/network/tcp_wire.cpp
                            transport/network/put_client.cpp transport/network/put_server.cpp)
# A target of its own, so that tests can link it without compiling it again.
file(GLOB plugin_sources CONFIGURE_DEPENDS transport/network/plugin/*.cpp)
add_library(braid_plugins OBJECT ${plugin_sources})
target_link_libraries(braid_plugins PUBLIC braid_control ${CMAKE_DL_LIBS})
target_link_libraries(nccl PRIVATE braid_plugins)

# Only UCX's headers are needed to build; the library is opened when a job wants it.
find_path(BRAID_UCX_INCLUDE_DIR ucp/api/ucp.h)
if(BRAID_UCX_INCLUDE_DIR)
  target_sources(nccl PRIVATE transport/network/ucx.cpp transport/network/ucx_trial.cpp transport/network/ucx_wire.cpp)
  target_include_directories(nccl SYSTEM PRIVATE ${BRAID_UCX_INCLUDE_DIR})
else()
  message(STATUS "Building without UCX, whose headers were not found")
  target_sources(nccl PRIVATE transport/network/no_ucx.cpp)
endif()
