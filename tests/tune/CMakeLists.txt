target_sources(unit_tests PRIVATE fit_test.cpp ${PROJECT_SOURCE_DIR}/cli/tune/fit.cpp
                                  ${PROJECT_SOURCE_DIR}/cli/tune/least_squares.cpp)
target_include_directories(unit_tests PRIVATE ${PROJECT_SOURCE_DIR}/cli)

if(NOT BRAID_SANITIZE)
  add_test(NAME Tune COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/tune_test.py)
  set_tests_properties(Tune PROPERTIES ENVIRONMENT BRAID_TEST_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
endif()
