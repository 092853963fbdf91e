# Static, since the library may need only the C and C++ runtimes to load.
find_path(PUGIXML_INCLUDE_DIR pugixml.hpp REQUIRED)
find_library(PUGIXML_ARCHIVE libpugixml.a REQUIRED)

file(GLOB_RECURSE topology_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
add_library(braid_topology STATIC ${topology_sources})
target_include_directories(braid_topology SYSTEM PRIVATE ${PUGIXML_INCLUDE_DIR})
target_link_libraries(braid_topology PUBLIC braid_core PRIVATE ${PUGIXML_ARCHIVE} ${CMAKE_DL_LIBS})
# It runs once a communicator, and higher levels mostly lengthen the build.
target_compile_options(braid_topology PRIVATE $<$<CONFIG:Release>:-O1>)
