// The choice of instruction set.
#pragma once

#include "core/path.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

Path best_path();

// The forced path, or else the best. Throws if the forced one cannot run here.
Path chosen_path();

const Kernels& kernels_of(Path path);

}  // namespace fusedops::cpu
