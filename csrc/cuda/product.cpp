// Chooses a product of triton_kernels/linear/, and shares the work among its programs.
#include <algorithm>
#include <bit>
#include <numbers>

#include "core/layout.h"
#include "core/path.h"
#include "cuda/driver.h"
#include "cuda/host_experts.h"
#include "cuda/product_arguments.h"
#include "cuda/product_form.h"
#include "cuda/run.h"
#include "cuda/weight.h"

namespace fusedops::cuda {
namespace {

// Each bundle decodes the weight again. For more, dequantizing once and a dense product are
// quicker.
constexpr int64_t kMostBundles = 2;
// With few tokens, warps split K until the GPU has about this many rows to work on.
constexpr int64_t kRowsInFlight = 1 << 15;
// The largest bundle of the kernel for few tokens. That for a batch has up to eight times as many.
constexpr int64_t kFewTokens = 32;
// For experts, a batch is a seventh quicker than bundles of 32.
constexpr int64_t kFewRoutedTokens = 16;

// How the tokens are cut into bundles, which each share a matrix.
struct Bundling {
  bool is_batch() const { return size > kFewTokens; }
  bool is_single() const { return size == 1 && !form->indexed; }
  bool operator==(const Bundling&) const = default;

  const Format::Product* form;
  int64_t size, count;
  bool is_routed = false;
};

// The interpreter, whose device is negative, stands for an H100.
int architecture_or_hopper(int device) { return device < 0 ? 90 : architecture_of(device); }

// A tensor core cuts off its sums where it could round them. Over more columns than a part gets,
// that would show in the result.
int64_t fewest_parts(const Product& product) {
  return ceil_div(product.weight.K, product.x.dtype == DType::Float16 ? 1 << 13 : 1 << 16);
}

bool may_batch(const Product& product, int device) {
  if (product.batch_invariant || architecture_or_hopper(device) != 90) return false;
  const int64_t parts = fewest_parts(product);
  // Total knows no experts, and so not their biases.
  return parts == 1 || (!product.ids.data && parts <= kMostBatchParts &&
                        product.tokens * product.weight.N <= kMostCount / kMostBatchParts);
}

// Its three launches must pay off, and a small weight's dense copy stays in the cache. Measured
// beside the kernel for few tokens up to 32, and beside dequantizing above.
bool batch_is_quicker(const Product& product) {
  if (product.ids.data || forced_path() != Path::Automatic) return true;
  const int64_t tokens = product.tokens, millions = product.weight.N * product.weight.K / 1000000;
  if (tokens > 128) return millions >= 24 && !product.weight.format->has_codebook;
  return millions >= (tokens > kFewTokens && tokens <= 64 ? 2 : 8);
}

Bundling bundling_of(const Product& product, int device) {
  const Format::Product* form = form_of(product.weight, false);
  const int64_t tokens = product.tokens, matrices = product.weight.matrices();
  const bool is_routed = product.ids.data;
  if (tokens == 1 && !product.batch_invariant) return {form, 1, 1};
  if (is_routed && (tokens == product.per_row || 4 * tokens <= matrices)) {
    return {form, 1, tokens};  // hardly any share an expert
  }
  const int64_t wanted = is_routed ? 2 * tokens / matrices : tokens;
  int64_t size = wanted <= 8 ? 8 : wanted <= 16 || !form->is_common ? 16 : kFewTokens;
  if (wanted > (is_routed ? kFewRoutedTokens : size) && may_batch(product, device) &&
      batch_is_quicker(product)) {
    if (const Format::Product* batched = form_of(product.weight, true)) {
      const bool has_256 = batched->is_common && !product.weight.format->packs_rows && !is_routed;
      form = batched, size = wanted <= 64 ? 64 : wanted <= 128 || !has_256 ? 128 : 256;
    }
  }
  return {form, size, is_routed ? tokens / size + matrices + 1 : ceil_div(tokens, size), is_routed};
}

// The products that one launch serves.
using Members = std::span<const Product* const>;

// How often K is halved among a program's warps. Without experts that depends on the weights alone,
// so a token's bits do not depend on the other tokens.
int halvings_of(Members members, const Bundling& bundling) {
  const Product& product = *members[0];
  int64_t rows = 0;
  uint64_t fewest = 1;
  for (const Product* member : members) {
    const Weight& weight = member->weight;
    rows += weight.N * (product.ids.data ? std::min(bundling.count, product.tokens) : 1);
    if (weight.is_indexed()) {
      fewest = std::max<uint64_t>(fewest, ceil_div(weight.groups, kIndexedGroupsPerWarp));
    }
  }
  const int64_t parts = std::min(kRowsInFlight / rows, product.weight.K / kLinearStep);
  return std::bit_width(uint64_t(std::clamp<int64_t>(parts, std::bit_ceil(fewest), kLinearWarps))) -
         1;
}

// The launches for some members, and the memory that they need until they have started. A batch
// has one member.
class ProductLaunches {
 public:
  ProductLaunches(Members members, int device)
      : members_(members),
        product_(*members[0]),
        weight_(product_.weight),
        bundling_(bundling_of(product_, device)),
        device_(device),
        launches_(device),
        experts_(product_.ids) {}

  bool start() {
    for (size_t at = 0; at < members_.size(); ++at) {
      parts_[at] = members_[at]->weight.parts;
      if (!add_fetches(*members_[at], parts_[at], launches_, workspace_, device_)) return false;
    }
    if (bundling_.is_routed && !add_routing()) return false;
    const bool is_complete = bundling_.is_batch()    ? add_batch()
                             : bundling_.is_single() ? add_single()
                                                     : add_few_tokens();
    return is_complete && launches_.start();
  }

 private:
  bool add_routing() {
    const LaunchOf<Route> launch = launches_.add(Route{});
    if (!launch) return false;
    order_ = allocate(bundling_.count * (bundling_.size + 1), DType::Int32);
    experts_ = {order_ + 4 * bundling_.count * bundling_.size, DType::Int32};
    launch.fill(weight_.matrices() + 1, {.order = order_,
                                         .experts = experts_.data,
                                         .ids = product_.ids.data,
                                         .dtype = code_of(product_.ids.dtype),
                                         .count = product_.tokens,
                                         .matrices = weight_.matrices(),
                                         .per_bundle = bundling_.size});
    return true;
  }

  // The members as a kernel takes them, and the programs that each bundle needs.
  std::pair<std::vector<Member>, int64_t> share_out(int64_t rows_per_program) const {
    int64_t per_bundle = 0;
    std::vector<Member> members;
    members.reserve(kLinearMembers);
    for (const Product* member : members_) {
      members.push_back({.out = out_of(*member),
                         .bias = bias_of(*member),
                         .weight = weight_of(members.size()),
                         .first_program = per_bundle});
      per_bundle += ceil_div(member->weight.N, rows_per_program);
    }
    while (members.size() < kLinearMembers) {
      members.emplace_back(members[0]).first_program = per_bundle;  // which no program reaches
    }
    return {std::move(members), per_bundle};
  }

  bool add_single() {
    const LaunchOf<LinearSingle> launch = launches_.add(variant_as<LinearSingle>());
    if (!launch) return false;
    const int halvings = halvings_of(members_, bundling_);
    auto [members, per_bundle] = share_out(rows_of(launch.kernel()) >> halvings);
    const fusedops::Gate& gate = product_.gate;
    launch.fill(bundling_.count * per_bundle,
                {.tokens = tokens(),
                 .members = std::move(members),
                 .programs_per_bundle = divisor(per_bundle),
                 .halvings = halvings,
                 .is_settled = product_.is_settled,
                 .norm = argument_of(product_.norm),
                 .gate = {.up = gate.up.data,
                          .up_stride = gate.up.row_stride,
                          .linear = -std::numbers::log2e * gate.linear,
                          .cubic = -std::numbers::log2e * gate.cubic},
                 .residual = product_.residual});
    return true;
  }

  bool add_few_tokens() {
    Linear variant = variant_as<Linear>();
    variant.tokens = std::max<int64_t>(bundling_.size, 8);
    const LaunchOf<Linear> launch = launches_.add(variant);
    if (!launch) return false;
    const int halvings = halvings_of(members_, bundling_);
    auto [members, per_bundle] = share_out(rows_of(launch.kernel()) >> halvings);
    launch.fill(bundling_.count * per_bundle, {.tokens = tokens(),
                                               .members = std::move(members),
                                               .programs_per_bundle = divisor(per_bundle),
                                               .halvings = halvings,
                                               .is_settled = product_.is_settled});
    return true;
  }

  bool add_batch() {
    const int64_t steps = ceil_div(weight_.K, kLinearStep),
                  places = bundling_.count * bundling_.size;
    const LaunchOf<Arrange> arrange = launches_.add(Arrange{});
    if (!arrange) return false;
    const std::byte* arranged = allocate(places * steps * kLinearStep, product_.x.dtype);
    arrange.fill(places / 8 * steps, {.arranged = arranged,
                                      .tokens = tokens(),
                                      .columns = weight_.K,
                                      .steps = divisor(steps),
                                      .width = std::min(bundling_.form->group, 32) / 4});

    const LaunchOf<LinearBatch> launch = launches_.add(variant_as<LinearBatch>());
    if (!launch) return false;
    const int64_t tiles = ceil_div(weight_.N, rows_of(launch.kernel()));
    const int64_t parts = parts_for(bundling_.count * tiles, steps);
    const int64_t count = product_.tokens * weight_.N;
    const std::byte* sums = parts > 1 ? allocate(parts * count, DType::Float32) : nullptr;
    launch.fill(bundling_.count * tiles * parts,
                {.out = sums ? dense(sums, 4 * count, 4 * weight_.N, 4) : out_of(product_),
                 .bias = bias_of(product_),
                 .tokens = tokens(),
                 .arranged = arranged,
                 .weight = weight_of(0),
                 .programs_per_bundle = divisor(tiles * parts),
                 .parts = divisor(parts),
                 .is_settled = product_.is_settled});
    return !sums || add_total(sums, parts, count);
  }

  // Whole waves of programs, and as few as will do.
  int64_t parts_for(int64_t programs, int64_t steps) const {
    if (bundling_.is_routed) return 1;
    const int64_t per_wave = std::max<int64_t>(multiprocessors_of(device_) / programs, 1);
    return std::min(
        {ceil_div(fewest_parts(product_), per_wave) * per_wave, steps, kMostBatchParts});
  }

  bool add_total(const std::byte* sums, int64_t parts, int64_t count) {
    const LaunchOf<Total> launch = launches_.add(Total{.dtype = name_of(product_.x.dtype)});
    if (!launch) return false;
    launch.fill(ceil_div(count, launch.kernel().tile_elements), {.out = out_of(product_),
                                                                 .bias = bias_of(product_),
                                                                 .sums = sums,
                                                                 .parts = parts,
                                                                 .count = count,
                                                                 .rows = divisor(weight_.N)});
    return true;
  }

  template <class Kind>
  Kind variant_as() const {
    return {.decoder = weight_.format->decoder,
            .x = name_of(product_.x.dtype),
            .tokens = bundling_.size,
            .group = bundling_.form->group,
            .bits = bundling_.form->bits,
            .down = bundling_.form->down,
            .nested = bundling_.form->nested,
            .fp8 = bundling_.form->fp8,
            .indexed = bundling_.form->indexed};
  }

  // Of all of a program's warps together.
  static int64_t rows_of(const Kernel& kernel) { return kernel.threads / 32 * kernel.repeats * 16; }

  Tokens tokens() const { return tokens_of(product_, bundling_.size, order_, experts_); }

  PackedWeight weight_of(size_t member) const {
    const Weight& weight = members_[member]->weight;
    const StackAxis stack = weight.stack.empty() ? StackAxis{} : weight.stack[0];
    const int64_t unit = bundling_.form->indexed ? weight.group : bundling_.form->group;
    return argument_of(weight, parts_[member], stack, unit, device_);
  }

  const std::byte* allocate(int64_t size, DType dtype) {
    return workspace_.emplace_back(allocate_workspace(size, dtype, device_)).data;
  }

  const Members members_;
  const Product& product_;  // the first
  const Weight& weight_;
  const Bundling bundling_;
  const int device_;
  Launches launches_;
  std::vector<Tensor> workspace_;
  std::array<Parts, kLinearMembers> parts_;  // of each member, once it is on the GPU
  Ids experts_;                              // of each bundle
  const std::byte* order_ = nullptr;
};

}  // namespace

bool takes(const Product& product, int device) {
  const bool has_tensor_cores = architecture_or_hopper(device) >= 80;
  if (!has_tensor_cores || product.x.dtype == DType::Float32 || !form_of(product.weight, false)) {
    return false;
  }
  const Bundling bundling = bundling_of(product, device);
  if (product.has_neighbours() && !bundling.is_single()) return false;
  const int64_t most =
      kMostCount / kLinearMembers / std::max(bundling.size, ceil_div(product.weight.N, 16));
  return bundling.count <= (product.needs_fusion() ? most : kMostBundles);
}

bool is_quicker_in_fp8(const Product& product, int device) {
  return architecture_or_hopper(device) >= 89 && product.x.dtype != DType::Float32 &&
         product.tokens >= kFp8FewestTokens && (product.weight.N | product.weight.K) % 16 == 0;
}

bool run(const Product& product, int device) {
  const Product* members[] = {&product};
  return ProductLaunches(members, device).start();
}

// The weights that have the same kernel for few tokens share a launch.
bool run(const ProductGroup& group, int device) {
  std::vector<const Product*> left;
  for (const Product& product : group) left.push_back(&product);
  while (!left.empty()) {
    const Product* first = left[0];
    const Bundling bundling = bundling_of(*first, device);
    const auto others = std::ranges::stable_partition(left, [&](const Product* other) {
      return other == first || (!bundling.is_batch() && bundling_of(*other, device) == bundling &&
                                other->weight.matrices() == first->weight.matrices());
    });
    if (!ProductLaunches({left.begin(), others.begin()}, device).start()) return false;
    left.erase(left.begin(), others.begin());
  }
  return true;
}

}  // namespace fusedops::cuda
