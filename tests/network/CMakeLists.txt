# The decoders' sources that are not in braid_core.
set(decoders decoders.cpp)
foreach(name address_list control_message atfork socket tls_session openssl)
  list(APPEND decoders ${PROJECT_SOURCE_DIR}/src/bootstrap/${name}.cpp)
endforeach()
include_directories(SYSTEM ${OPENSSL_INCLUDE_DIR})
link_libraries(${CMAKE_DL_LIBS})

add_executable(network_tests decoder_test.cpp ${decoders})
target_link_libraries(network_tests PRIVATE braid_core)
target_compile_options(network_tests PRIVATE -O0)
add_test_program(network_tests)

# Sockets, TLS and the Dialer, from inside.
add_executable(connection_tests connection_test.cpp rendezvous_test.cpp
                                ${PROJECT_SOURCE_DIR}/src/transport/network/dialer.cpp)
target_link_libraries(connection_tests PRIVATE braid_control)
add_test_program(connection_tests)

# The fuzzer needs Clang and BRAID_SANITIZE=address,undefined,fuzzer-no-link.
if(BRAID_SANITIZE MATCHES fuzzer)
  add_executable(decoder_fuzzer ${decoders})
  target_include_directories(decoder_fuzzer PRIVATE ..)
  target_link_libraries(decoder_fuzzer PRIVATE braid_core -fsanitize=fuzzer)
endif()
