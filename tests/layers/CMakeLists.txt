if(NOT BRAID_SANITIZE)
  add_test(NAME Layers COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py)
endif()
