// Stacks of experts that lie in the host's pinned memory.
#pragma once

#include "core/product.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

// Points the parts that lie there to copies in `workspace`, and adds the launches that copy the
// chosen matrices. False if there is no kernel.
bool add_fetches(const Product& product, Parts& parts, Launches& launches,
                 std::vector<Tensor>& workspace, int device);

}  // namespace fusedops::cuda
