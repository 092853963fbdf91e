if(BRAID_SANITIZE)
  return()
endif()

file(GLOB releases CONFIGURE_DEPENDS */commands.txt)
foreach(commands ${releases})
  cmake_path(GET commands PARENT_PATH folder)
  cmake_path(GET folder FILENAME release)
  add_test(NAME Released.${release} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/released_test.py ${folder})
  set_tests_properties(Released.${release} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "BRAID_TEST_BUILD=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
