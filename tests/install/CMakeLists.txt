if(NOT BRAID_SANITIZE)
  add_test(NAME Install COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/install_test.py)
  set_tests_properties(Install PROPERTIES ENVIRONMENT BRAID_TEST_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
endif()
