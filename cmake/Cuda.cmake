option(SFI_CUDA "Build the CUDA executor" OFF)
