# The library and nccl.h go into folders of their own, so that they never shadow a system's NCCL. The command finds the
# library at ../lib from its real place, here as in the build folder.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  # All within the Python package.
  set(home braid)
  set(include_dir braid/include)
  set(cmake_dir braid/cmake)
  set(doc_dir braid/doc)
else()
  set(home ${CMAKE_INSTALL_LIBDIR}/braid)
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR}/braid)
  set(cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Braid)
  set(doc_dir ${CMAKE_INSTALL_DATAROOTDIR}/doc/braid)
endif()
set(library_dir ${home}/lib)
set(generated ${PROJECT_BINARY_DIR}/packaging)

install(TARGETS braid RUNTIME DESTINATION ${home}/bin)
install(TARGETS nccl LIBRARY DESTINATION ${library_dir} NAMELINK_SKIP)
if(TARGET braid_virtual_gpus)
  install(TARGETS braid_virtual_gpus braid_zero_copy LIBRARY DESTINATION ${library_dir})
endif()
install(DIRECTORY include/ DESTINATION ${include_dir})

configure_package_config_file(cmake/BraidConfig.cmake.in ${generated}/BraidConfig.cmake
                              INSTALL_DESTINATION ${cmake_dir} PATH_VARS library_dir include_dir)
write_basic_package_version_file(${generated}/BraidConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${generated}/BraidConfig.cmake ${generated}/BraidConfigVersion.cmake DESTINATION ${cmake_dir})

# The licences of what is compiled in.
foreach(package libfmt-dev libpugixml-dev libcli11-dev nlohmann-json3-dev)
  if(EXISTS /usr/share/doc/${package}/copyright)
    file(REAL_PATH /usr/share/doc/${package}/copyright notice)
    install(FILES ${notice} DESTINATION ${doc_dir}/third-party RENAME ${package})
  endif()
endforeach()

if(SKBUILD)
  install(PROGRAMS scripts/with-mps DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME braid-with-mps)
  return()  # A wheel can hold no symbolic link.
endif()

install(TARGETS nccl LIBRARY DESTINATION ${library_dir} NAMELINK_ONLY)
install(FILES LICENSE DESTINATION ${doc_dir} RENAME copyright)
install(FILES README.md DESTINATION ${doc_dir})
install(DIRECTORY docs examples DESTINATION ${doc_dir} PATTERN __pycache__ EXCLUDE)

# Paths are relative, so that an installation can be moved.
set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pkgconfig_to_headers ${pkgconfig_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR}/braid)
configure_file(cmake/braid.pc.in ${generated}/braid.pc @ONLY)
install(FILES ${generated}/braid.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

function(install_command_link name component)
  file(RELATIVE_PATH command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/braid/bin/${name})
  file(CREATE_LINK ${command} ${generated}/${name} SYMBOLIC)
  install(FILES ${generated}/${name} DESTINATION ${CMAKE_INSTALL_BINDIR} COMPONENT ${component})
endfunction()
install_command_link(braid Unspecified)
install(PROGRAMS scripts/with-mps DESTINATION ${CMAKE_INSTALL_BINDIR} RENAME braid-with-mps)

if(TARGET braid-bench-mpi)
  add_dependencies(braid braid-bench-mpi)  # Whoever builds the command may go on to install.
  set_target_properties(braid-bench-mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS braid-bench-mpi RUNTIME DESTINATION ${home}/bin COMPONENT mpi)
  install_command_link(braid-bench-mpi mpi)
endif()

set(CPACK_GENERATOR DEB)
# The package leaves the component mpi out, so that it depends on no MPI.
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL Unspecified)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_PACKAGE_NAME braid)
set(CPACK_PACKAGE_CONTACT "The Braid authors")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Braid runs on NVIDIA GPUs, on one GPU shared by many ranks, and on CPUs.\nIt is independent of NVIDIA.")
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_STRIP_FILES ON)
include(CPack)
