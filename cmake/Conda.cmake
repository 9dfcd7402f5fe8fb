# Packages from conda-forge, in the user's cache directory, which ./dev and all checkouts share.

find_program(FEDMQ_CONDA NAMES micromamba mamba conda NO_CACHE)

# Installs the packages in the remaining arguments as the environment NAME, unless it exists.
# Sets PREFIX_VARIABLE to its path.
function(fedmq_install_conda_packages prefix_variable name)
  set(cache $ENV{XDG_CACHE_HOME})
  if(NOT cache)
    set(cache $ENV{HOME}/.cache)
  endif()
  set(prefix ${cache}/fedmq/${name})
  file(LOCK ${prefix}.lock GUARD FUNCTION)
  if(NOT EXISTS ${prefix}/complete)
    list(JOIN ARGN " " packages)
    message(STATUS "Installing ${packages} from conda-forge into ${prefix}")
    file(REMOVE_RECURSE ${prefix})
    execute_process(
      COMMAND ${FEDMQ_CONDA} create --yes --quiet --prefix ${prefix} --override-channels
              --channel conda-forge ${ARGN}
      COMMAND_ERROR_IS_FATAL ANY)
    file(TOUCH ${prefix}/complete)
  endif()
  set(${prefix_variable} ${prefix} PARENT_SCOPE)
endfunction()
