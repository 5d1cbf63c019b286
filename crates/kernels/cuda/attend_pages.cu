// Attention to a KV cache where it lies. A block takes one tile, for HEADS query heads that share a key-value head.
//
// A tile is some neighbouring rows of queries and a run of keys that they all have in common. The block fetches each of
// those keys once, into shared memory, for all its rows. It writes each row's attention to that run alone, with the log
// of its total weight, and `merge_parts` joins a row's runs.
//
// LANES neighbouring threads form a team, in which each holds one pack of a head. Teams are dealt out to the rows, and
// those of one row divide the keys among themselves. The host defines HEAD_DIM, HEADS, LANES and THREADS.

constexpr int TEAMS = THREADS / LANES;
// A team rescales its sums once for this many keys.
constexpr int KEYS_PER_STEP = 4;
constexpr int STAGED_KEYS = TEAMS * KEYS_PER_STEP;

struct Tile {
  long long first_row;
  long long num_rows;
  // The row of the page table that lists the keys' pages.
  long long slot;
  long long key_start;
  long long key_end;
  // Which of each row's parts this is.
  long long part;
};

// A softmax in progress, for one head. `total` and `output` are relative to exp(highest).
struct Running {
  float highest;
  float total;
  Pack<float> output;
};

union SharedMemory {
  struct {
    Pack<Element> keys[STAGED_KEYS][LANES];
    Pack<Element> values[STAGED_KEYS][LANES];
  } staged;
  Running results[TEAMS][LANES];
};

// Takes the staged keys `first`, `first + gap` and so on into a team's sums. It sees only those from `begin` up
// to `end`.
__device__ __forceinline__ void attend_step(const SharedMemory& shared, const Pack<float> (&query)[HEADS],
                                            Running (&running)[HEADS], int first, int gap, int begin, int end) {
  const int lane = threadIdx.x % LANES;

  float weights[KEYS_PER_STEP][HEADS];
#pragma unroll
  for (int k = 0; k < KEYS_PER_STEP; ++k) {
    const int index = first + k * gap;
    const Pack<float> key = load_pack(shared.staged.keys[min(index, STAGED_KEYS - 1)][lane].at);
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
      float score = 0.0f;
#pragma unroll
      for (int i = 0; i < PACK; ++i) score += query[head].at[i] * key.at[i];
      score = across_lanes<Sum, LANES>(score);
      weights[k][head] = index >= begin && index < end ? score : VERY_LOW;
    }
  }

#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    float highest = running[head].highest;
#pragma unroll
    for (int k = 0; k < KEYS_PER_STEP; ++k) highest = fmaxf(highest, weights[k][head]);
    const float shrink = __expf(running[head].highest - highest);
    running[head].highest = highest;
    running[head].total *= shrink;
#pragma unroll
    for (int i = 0; i < PACK; ++i) running[head].output.at[i] *= shrink;
  }

#pragma unroll
  for (int k = 0; k < KEYS_PER_STEP; ++k) {
    const int index = first + k * gap;
    if (index < begin || index >= end) continue;
    const Pack<float> value = load_pack(shared.staged.values[index][lane].at);
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
      const float weight = __expf(weights[k][head] - running[head].highest);
      running[head].total += weight;
#pragma unroll
      for (int i = 0; i < PACK; ++i) running[head].output.at[i] += weight * value.at[i];
    }
  }
}

// Joins the results of the `count` teams of one row, which are `gap` apart.
__device__ __forceinline__ Running join_teams(const SharedMemory& shared, int first_team, int gap, int count) {
  const int lane = threadIdx.x % LANES;
  Running joined = {VERY_LOW, 0.0f, {}};
  for (int member = 0; member < count; ++member) {
    joined.highest = fmaxf(joined.highest, shared.results[first_team + member * gap][lane].highest);
  }
  for (int member = 0; member < count; ++member) {
    const Running& own = shared.results[first_team + member * gap][lane];
    const float share = __expf(own.highest - joined.highest);
    joined.total += share * own.total;
#pragma unroll
    for (int i = 0; i < PACK; ++i) joined.output.at[i] += share * own.output.at[i];
  }
  return joined;
}

// `lengths` says how many keys each row has. It does not fall within a tile, unless it is past the tile's keys.
// A row sees the last `window` of its keys.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_pages(const Element* queries, const Element* keys, const Element* values, const int* page_table,
                 const long long* tiles, const long long* lengths, const long long* part_starts, float* part_outputs,
                 float* part_log_totals, long long pages_per_slot, long long query_heads, long long kv_heads,
                 long long window) {
  __shared__ SharedMemory shared;

  const Tile tile = reinterpret_cast<const Tile*>(tiles)[blockIdx.x];
  const int num_rows = (int)tile.num_rows;
  if (num_rows == 0) return;

  const int team = threadIdx.x / LANES;
  const int lane = threadIdx.x % LANES;
  // Where a head is not a power of two packs wide, the last lanes of a team hold zeros.
  const bool holds_data = lane * PACK < HEAD_DIM;
  const int teams_per_row = TEAMS / num_rows;
  const int place_in_row = team / num_rows;
  const long long row = tile.first_row + team % num_rows;
  const long long first_head = blockIdx.y * HEADS;
  const long long kv_head = first_head / (query_heads / kv_heads);

  Pack<float> query[HEADS];
  Running running[HEADS];
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    query[head] = {};
    if (holds_data) query[head] = load_pack(queries + (row * query_heads + first_head + head) * HEAD_DIM + lane * PACK);
#pragma unroll
    for (int i = 0; i < PACK; ++i) query[head].at[i] *= rsqrtf((float)HEAD_DIM);
    running[head] = {VERY_LOW, 0.0f, {}};
  }

  const int* pages = page_table + tile.slot * pages_per_slot;
  const int block_end = (int)min(tile.key_end, lengths[tile.first_row + num_rows - 1]);
  // Teams that are left over when the rows do not divide them see no key.
  const int own_end = place_in_row < teams_per_row ? (int)min(tile.key_end, lengths[row]) : 0;
  const int own_begin = (int)(lengths[row] - min(lengths[row], window));

  for (int start = (int)tile.key_start; start < block_end; start += STAGED_KEYS) {
#pragma unroll
    for (int k = 0; k < KEYS_PER_STEP; ++k) {
      const int index = k * TEAMS + team;
      Pack<Element> key = {};
      Pack<Element> value = {};
      if (holds_data && start + index < block_end) {
        const long long place = (pages[start + index] * kv_heads + kv_head) * HEAD_DIM + lane * PACK;
        key = *reinterpret_cast<const Pack<Element>*>(keys + place);
        value = *reinterpret_cast<const Pack<Element>*>(values + place);
      }
      shared.staged.keys[index][lane] = key;
      shared.staged.values[index][lane] = value;
    }
    __syncthreads();

    // Every thread takes the same number of steps, because they exchange scores within their warps.
    const int num_staged = min(STAGED_KEYS, block_end - start);
    for (int first = 0; first < num_staged; first += teams_per_row * KEYS_PER_STEP) {
      attend_step(shared, query, running, first + place_in_row, teams_per_row, own_begin - start,
                  min(num_staged, own_end - start));
    }
    __syncthreads();
  }

  const long long part = part_starts[row] + tile.part;
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    shared.results[team][lane] = running[head];
    __syncthreads();
    if (place_in_row == 0) {
      Running joined = join_teams(shared, team, num_rows, teams_per_row);
      // An early token of a prompt may see none of the tile's keys.
      const bool is_empty = joined.total == 0.0f;
      const long long place = part * query_heads + first_head + head;
#pragma unroll
      for (int i = 0; i < PACK; ++i) joined.output.at[i] = is_empty ? 0.0f : joined.output.at[i] / joined.total;
      if (holds_data) store_pack(part_outputs + place * HEAD_DIM + lane * PACK, joined.output);
      if (lane == 0) part_log_totals[place] = is_empty ? VERY_LOW : joined.highest + logf(joined.total);
    }
    __syncthreads();
  }
}
