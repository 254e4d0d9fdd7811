// The chip in Verilator, with a DRAM on its AXI4 master and a host on its AXI4-Lite port.
// bench.py defines BUS, SCRATCHPAD and ACCUMULATORS, in bytes, and calls the functions at the end.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <random>

#include "Vaccc_chip.h"
#include "verilated.h"

namespace {

constexpr int HUNG = -1, BAD_BURST = -2;
constexpr uint8_t OKAY = 0, DECODE_ERROR = 3;

struct Burst {
  uint64_t address, due;
  unsigned beats;
  uint8_t id, response;
};

VerilatedContext *with_random_state(VerilatedContext *context, int seed) {
  context->randReset(2);
  context->randSeed(seed + 1);
  return context;
}

struct Bench {
  uint8_t *dram, *shadow;  // `shadow` follows the chip's two memories, from its trace
  uint64_t base, size, latency;
  double beat_cycles, stalls;
  int seed;

  VerilatedContext context;
  Vaccc_chip chip{with_random_state(&context, seed)};
  std::minstd_rand random{static_cast<unsigned>(seed) + 1};
  std::deque<Burst> reads, writes, answers;
  uint64_t now = 0;
  double free_at = 0;  // reads and writes share one channel
  int finished = 0;
  bool bad_burst = false;

  bool willing() { return stalls == 0 || random() >= stalls * random.max(); }

  Burst accept(uint64_t address, unsigned length, uint8_t id) {
    const unsigned bytes = (length + 1) * BUS;
    bad_burst |= address % BUS || address % 4096 + bytes > 4096;
    const bool inside = address >= base && address - base + bytes <= size;
    return {address - base, now + latency, length + 1, id, inside ? OKAY : DECODE_ERROR};
  }

  void take_channel() { free_at = std::max<double>(free_at, now - 0.999) + beat_cycles; }

  // Sets what DRAM offers in this cycle. What is valid stays until it is taken.
  void offer() {
    chip.m_axi_arready = willing();
    chip.m_axi_awready = willing();
    if (!chip.m_axi_rvalid && !reads.empty() && reads.front().due <= now && free_at <= now &&
        willing()) {
      Burst &burst = reads.front();
      if (burst.response == OKAY) std::memcpy(&chip.m_axi_rdata, dram + burst.address, BUS);
      burst.address += BUS;
      chip.m_axi_rid = burst.id;
      chip.m_axi_rresp = burst.response;
      chip.m_axi_rlast = --burst.beats == 0;
      chip.m_axi_rvalid = 1;
      if (!burst.beats) reads.pop_front();
      take_channel();
    }
    chip.m_axi_wready = !writes.empty() && free_at <= now && willing();
    if (!chip.m_axi_bvalid && !answers.empty() && answers.front().due <= now && willing()) {
      chip.m_axi_bresp = answers.front().response;
      chip.m_axi_bvalid = 1;
      answers.pop_front();
    }
  }

  void receive() {
    if (chip.m_axi_wvalid && chip.m_axi_wready) {
      Burst &burst = writes.front();
      if (burst.response == OKAY)
        copy(dram + burst.address, 0, BUS, &chip.m_axi_wdata, &chip.m_axi_wstrb, BUS);
      burst.address += BUS;
      bad_burst |= chip.m_axi_wlast != (--burst.beats == 0);
      if (!burst.beats) {
        burst.due = now + latency;
        answers.push_back(burst);
        writes.pop_front();
      }
      take_channel();
    }
    if (chip.m_axi_arvalid && chip.m_axi_arready)
      reads.push_back(accept(chip.m_axi_araddr, chip.m_axi_arlen, chip.m_axi_arid));
    if (chip.m_axi_awvalid && chip.m_axi_awready)
      writes.push_back(accept(chip.m_axi_awaddr, chip.m_axi_awlen, chip.m_axi_awid));
  }

  static void copy(uint8_t *memory, unsigned address, unsigned size, const void *data,
                   const void *mask, unsigned bytes) {
    for (unsigned i = 0; i < bytes; i += 8)
      for (unsigned bits = static_cast<const uint8_t *>(mask)[i / 8], at = i; bits; bits >>= 1, ++at)
        if (bits & 1) memory[(address + at) % size] = static_cast<const uint8_t *>(data)[at];
  }

  void edge() {
    chip.clk = 0;
    chip.eval();
    chip.clk = 1;
    chip.eval();
  }

  // No output of the chip depends on an input within a cycle, so they are known before the edge.
  void cycle() {
    offer();
    receive();
    const bool read = chip.m_axi_rready, answered = chip.m_axi_bready;
    edge();
    chip.m_axi_rvalid &= !read;
    chip.m_axi_bvalid &= !answered;
    ++now;
    copy(shadow, chip.trace_scratchpad_address, SCRATCHPAD, &chip.trace_scratchpad_data,
         &chip.trace_scratchpad_mask, sizeof chip.trace_scratchpad_data);
    copy(shadow + SCRATCHPAD, chip.trace_accumulators_address, ACCUMULATORS,
         &chip.trace_accumulators_data, &chip.trace_accumulators_mask,
         sizeof chip.trace_accumulators_data);
    finished |= chip.trace_finished;
  }

  // Runs until the cycle in which `flag` is set has ended. A port that never answers is left.
  void await(const CData &flag) {
    for (int left = 100; left && !flag; --left) cycle();
    cycle();
  }

  void reset() {
    chip.m_axi_rvalid = chip.m_axi_bvalid = 0;
    chip.s_axil_awvalid = chip.s_axil_wvalid = chip.s_axil_arvalid = 0;
    chip.s_axil_bready = chip.s_axil_rready = 1;
    chip.s_axil_wstrb = 15;
    chip.rst = 1;
    edge();
    chip.rst = 0;
  }
};

}  // namespace

extern "C" {

Bench *bench_open(uint8_t *dram, uint8_t *shadow, uint64_t base, uint64_t size, uint64_t latency,
                  double beat_cycles, double stalls, int seed) {
  Bench *bench = new Bench{dram, shadow, base, size, latency, beat_cycles, stalls, seed};
  bench->reset();
  return bench;
}

void bench_close(Bench *bench) { delete bench; }

uint64_t bench_now(Bench *bench) { return bench->now; }

void bench_write(Bench *bench, uint32_t offset, uint32_t value) {
  Vaccc_chip &chip = bench->chip;
  chip.s_axil_awaddr = offset;
  chip.s_axil_wdata = value;
  chip.s_axil_awvalid = chip.s_axil_wvalid = 1;
  bench->await(chip.s_axil_awready);
  chip.s_axil_awvalid = chip.s_axil_wvalid = 0;
  bench->await(chip.s_axil_bvalid);
}

uint32_t bench_read(Bench *bench, uint32_t offset) {
  Vaccc_chip &chip = bench->chip;
  chip.s_axil_araddr = offset;
  chip.s_axil_arvalid = 1;
  bench->await(chip.s_axil_arready);
  chip.s_axil_arvalid = 0;
  const uint32_t value = chip.s_axil_rdata;
  bench->await(chip.s_axil_rvalid);
  return value;
}

// Runs for at most `patience` cycles. Gives a bit for each unit that has finished a command, or 0
// once the chip is idle.
int bench_run(Bench *bench, uint64_t patience) {
  while (!bench->finished && bench->chip.busy && !bench->bad_burst) {
    if (!patience--) return HUNG;
    bench->cycle();
  }
  const int finished = bench->finished;
  bench->finished = 0;
  return bench->bad_burst ? BAD_BURST : finished;
}
}
