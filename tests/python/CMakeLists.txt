if(BRAID_SANITIZE)
  return()
endif()

# The package as a wheel lays it out, made of links, so that PYTHONPATH=build/python runs the sources.
set(package ${PROJECT_BINARY_DIR}/python/braid)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/braid/*.py)
foreach(entry ${entries} ${PROJECT_SOURCE_DIR}/python/braid/torch ${PROJECT_SOURCE_DIR}/include
              ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  cmake_path(GET entry FILENAME name)
  file(RELATIVE_PATH target ${package} ${entry})
  file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
endforeach()

add_test(NAME PyTorch COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/run.py)
set_tests_properties(PyTorch PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python SKIP_RETURN_CODE 77 TIMEOUT 900)
