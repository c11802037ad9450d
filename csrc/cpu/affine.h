// The parts of affine.cpp that quantize_dynamic also uses.
#pragma once

#include "core/affine.h"
#include "core/path.h"
#include "cpu/kernels.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {

void run_share(const AffineProblem& problem, TileWalk& walk, const Kernels& kernels);
void record_affine(Path path, const char* family, const Plan& plan);

}  // namespace fusedops::cpu
