#include "support/operation.hpp"

#include <cmath>
#include <cstring>
#include <list>
#include <thread>

#include "support/numbers.hpp"

namespace braid::test {
namespace {

/// Data repeats after this many elements. A prime, so that a chunk in the wrong place does not look right.
constexpr size_t kPeriod = 509;
constexpr size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xa5};

bool reduces(Kind kind) { return kind == Kind::allReduce || kind == Kind::reduce || kind == Kind::reduceScatter; }
bool inputHasAllBlocks(Kind kind) {
  return kind == Kind::reduceScatter || kind == Kind::allToAll || kind == Kind::scatter;
}
bool outputHasAllBlocks(Kind kind) { return kind == Kind::allGather || kind == Kind::allToAll || kind == Kind::gather; }

uint64_t mix(uint64_t seed, uint64_t value) {
  for (int round = 0; round < 3; ++round) {
    value = (value + seed) * 0x9e3779b97f4a7c15;
    value ^= value >> 29;
  }
  return value;
}

}  // namespace

Recipe Recipe::random(std::mt19937_64& random, int ranks, size_t bytes, bool pairwise) {
  Recipe recipe{.pairwise = pairwise};
  // All-reduce has the most algorithms, so it comes up more often.
  recipe.kind = random() % 4 == 0 ? Kind::allReduce : static_cast<Kind>(random() % kKindCount);
  recipe.type = static_cast<ncclDataType_t>(random() % ncclNumTypes);
  recipe.op = static_cast<ncclRedOp_t>(random() % ncclNumOps);
  recipe.root = static_cast<int>(random() % ranks);
  recipe.inPlace = random() % 3 == 0 && recipe.kind != Kind::shift;
  recipe.aligned = random() % 2 == 0;
  recipe.seed = random();
  const size_t blocks = inputHasAllBlocks(recipe.kind) || outputHasAllBlocks(recipe.kind) ? ranks : 1;
  const size_t most = std::max<size_t>(bytes / blocks / sizeOf(recipe.type), 1);
  const size_t scale = random() % 4 == 0 ? most : std::max<size_t>(most >> (random() % std::bit_width(most)), 1);
  recipe.count = random() % (scale + 1);
  if (recipe.aligned && random() % 2 == 0) recipe.count = recipe.count / 16 * 16;
  return recipe;
}

std::string Recipe::toString() const {
  constexpr std::array kNames{"allReduce", "broadcast", "reduce",  "allGather", "reduceScatter",
                              "allToAll",  "gather",    "scatter", "shift"};
  return (testing::Message() << kNames.at(static_cast<size_t>(kind)) << " type " << type << " op " << op << " count "
                             << count << " root " << root << (inPlace ? " in place" : "")
                             << (aligned ? "" : " unaligned"))
      .GetString();
}

Operation::Operation(const Rank& rank, int own, int ranks, const Recipe& recipe, const Placer& place)
    : recipe_(recipe),
      own_(own),
      ranks_(ranks),
      size_(sizeOf(recipe.type)),
      before_(layOut(), kGuard),
      memory_(rank, before_.size(), place) {
  repeat(periodOf([&](size_t i) { return element(own_, i); }), 0, &before_[input_.start], input_.blocks * recipe.count);
  reset();
}

size_t Operation::layOut() {
  const Kind kind = recipe_.kind;
  const bool isRoot = own_ == recipe_.root;
  input_.blocks = inputHasAllBlocks(kind) ? ranks_ : 1;
  output_.blocks = outputHasAllBlocks(kind) ? ranks_ : 1;
  if (!isRoot && (kind == Kind::broadcast || kind == Kind::scatter)) input_.blocks = 0;
  if (!isRoot && (kind == Kind::reduce || kind == Kind::gather)) output_.blocks = 0;

  const size_t block = recipe_.count * size_;
  const auto shift = [&](int buffer) {
    return recipe_.aligned ? 0 : mix(recipe_.seed, 2 * own_ + buffer) % 16 * size_;
  };
  input_.start = output_.start = kGuardBytes + shift(0);
  if (!recipe_.inPlace) {
    output_.start = (input_.start + input_.blocks * block) / kGuardBytes * kGuardBytes + 2 * kGuardBytes + shift(1);
  } else if (input_.blocks > 0 && output_.blocks > 0 && input_.blocks != output_.blocks) {
    (input_.blocks == 1 ? input_ : output_).start += own_ * block;
  }
  return std::max(input_.start + input_.blocks * block, output_.start + output_.blocks * block) + kGuardBytes;
}

uint64_t Operation::element(int owner, size_t index) const {
  const ncclDataType_t type = recipe_.type;
  const uint64_t random = mix(recipe_.seed, owner * kPeriod + index);
  const uint64_t anyBits = random >> (64 - 8 * size_);
  if (!isFloat(type) || !reduces(recipe_.kind)) return anyBits;
  if (recipe_.pairwise || recipe_.op == ncclMin || recipe_.op == ncclMax) {
    // Mostly numbers of like size, whose sums round; else anything, NaNs, subnormals and both zeros included.
    if (index % 8 == 0) return index % 64 == 0 ? encode(type, random % 2 == 0 ? 0.0 : -0.0) : anyBits;
    return encode(type, std::ldexp(static_cast<double>(static_cast<int64_t>(random)), -61));
  }
  // Only as many ranks differ from the identity as the narrowest type can take without rounding.
  const size_t place = (owner + index) % ranks_;
  if (recipe_.op == ncclProd) return encode(type, (random % 2 == 0 ? 1 : -1) * (place < 4 ? 1 << (random / 2 % 3) : 1));
  const size_t exactUpTo = size_t{2} << std::min(mantissaBits(type), 12);
  return encode(type,
                place < exactUpTo ? static_cast<double>(random % (std::max<size_t>(exactUpTo / ranks_, 1) + 1)) : 0);
}

Operation::Period Operation::periodOf(const std::function<uint64_t(size_t)>& value) const {
  Period period(2 * kPeriod * size_);
  const size_t used = std::min(kPeriod, recipe_.count * ranks_);
  for (size_t i = 0; i < used; ++i) {
    const uint64_t bits = value(i);
    std::memcpy(&period[i * size_], &bits, size_);
    std::memcpy(&period[(kPeriod + i) * size_], &bits, size_);
  }
  return period;
}

void Operation::repeat(const Period& period, size_t phase, std::byte* to, size_t count) const {
  for (size_t done = 0; done < count; done += kPeriod) {
    std::memcpy(to + done * size_, &period[phase % kPeriod * size_], std::min(kPeriod, count - done) * size_);
  }
}

ncclResult_t Operation::enqueue(ncclComm_t comm, cudaStream_t stream) const {
  const std::byte* in = input_.blocks > 0 ? memory_.data() + input_.start : nullptr;
  std::byte* out = output_.blocks > 0 ? memory_.data() + output_.start : nullptr;
  const Recipe& r = recipe_;
  switch (r.kind) {
    case Kind::allReduce:
      return ncclAllReduce(in, out, r.count, r.type, r.op, comm, stream);
    case Kind::broadcast:
      if (r.inPlace) return ncclBcast(out, r.count, r.type, r.root, comm, stream);
      return ncclBroadcast(in, out, r.count, r.type, r.root, comm, stream);
    case Kind::reduce:
      return ncclReduce(in, out, r.count, r.type, r.op, r.root, comm, stream);
    case Kind::allGather:
      return ncclAllGather(in, out, r.count, r.type, comm, stream);
    case Kind::reduceScatter:
      return ncclReduceScatter(in, out, r.count, r.type, r.op, comm, stream);
    case Kind::allToAll:
      return ncclAlltoAll(in, out, r.count, r.type, comm, stream);
    case Kind::gather:
      return ncclGather(in, out, r.count, r.type, r.root, comm, stream);
    case Kind::scatter:
      return ncclScatter(in, out, r.count, r.type, r.root, comm, stream);
    default:
      ncclGroupStart();
      ncclRecv(out, r.count, r.type, (own_ + ranks_ - r.root) % ranks_, comm, stream);
      ncclSend(in, r.count, r.type, (own_ + r.root) % ranks_, comm, stream);
      return ncclGroupEnd();
  }
}

void Operation::expectOutput(std::vector<std::byte>& image) const {
  const Kind kind = recipe_.kind;
  for (size_t block = 0; block < output_.blocks; ++block) {
    int source = outputHasAllBlocks(kind) ? static_cast<int>(block) : recipe_.root;
    if (kind == Kind::shift) source = (own_ + ranks_ - recipe_.root) % ranks_;
    const Period period = periodOf([&](size_t i) {
      if (!reduces(kind)) return element(source, i);
      std::vector<uint64_t> terms(ranks_);
      for (int owner = 0; owner < ranks_; ++owner) terms[owner] = element(owner, i);
      return reduceElements(recipe_.type, recipe_.op, terms);
    });
    repeat(period, inputHasAllBlocks(kind) ? own_ * recipe_.count : 0,
           &image[output_.start + block * recipe_.count * size_], recipe_.count);
  }
}

/// Rings and trees round 1/n, each scaled input and each partial sum of a float average.
bool Operation::isCloseEnough(const std::byte* actual, const std::byte* expected) const {
  if (recipe_.pairwise || !reduces(recipe_.kind) || recipe_.op != ncclAvg || !isFloat(recipe_.type)) return false;
  std::array<uint64_t, 2> bits{};
  std::memcpy(bits.data(), actual, size_);
  std::memcpy(&bits[1], expected, size_);
  const double exact = decode(recipe_.type, bits[1]);
  return std::abs(decode(recipe_.type, bits[0]) - exact) <=
         exact * std::ldexp(ranks_ + 2, -1 - mantissaBits(recipe_.type));
}

void Operation::check() const {
  std::vector<std::byte> expected = before_;
  expectOutput(expected);
  std::vector<std::byte> actual(expected.size());
  memory_.read(0, actual);
  if (std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return;
  const size_t outputEnd = output_.start + output_.blocks * recipe_.count * size_;
  for (size_t at = 0; at < actual.size(); at += size_) {
    if (std::memcmp(&actual[at], &expected[at], size_) == 0) continue;
    const bool inOutput = at >= output_.start && at < outputEnd;
    if (inOutput && isCloseEnough(&actual[at], &expected[at])) continue;
    FAIL() << recipe_.toString() << ": " << (inOutput ? "wrong output" : "a write outside the output") << " at byte "
           << static_cast<ptrdiff_t>(at - output_.start) << ": "
           << testing::PrintToString(std::vector(&actual[at], &actual[at] + size_)) << " for "
           << testing::PrintToString(std::vector(&expected[at], &expected[at] + size_));
  }
}

void runRandomOperations(const Rank& rank, ncclComm_t comm, uint64_t seed, int batches, size_t maxBytes,
                         bool pairwise) {
  std::mt19937_64 shared(seed);
  std::mt19937_64 own(mix(seed, rank.rank));
  for (int batch = 0; batch < batches && !testing::Test::HasFailure(); ++batch) {
    const bool grouped = shared() % 3 == 0;
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", batch " << batch << (grouped ? ", grouped" : ""));
    std::list<Operation> operations;
    for (uint64_t left = 1 + shared() % 8; left > 0; --left) {
      operations.emplace_back(rank, Recipe::random(shared, rank.size, maxBytes, pairwise));
    }
    if (grouped) ncclGroupStart();
    for (const Operation& operation : operations) {
      if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 1500));
      ASSERT_OK(operation.enqueue(comm, rank.stream));
    }
    ASSERT_OK(rank.outcome(grouped ? ncclGroupEnd() : ncclSuccess, comm));
    for (const Operation& operation : operations) operation.check();
  }
}

}  // namespace braid::test
