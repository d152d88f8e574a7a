"""The estimates' constants that come from measurement, and not from the hardware's manual. Each stands here only.

Every one is a cost or a share, so 0 switches its term off. Costs are in cycles of one core, unless the comment says
otherwise. An overhead is a share that is added: 0.01 makes something 1% slower. A name that ends in `_HIDDEN` is the
share of the shorter of computing and fetching that passes during the longer; see `cost.overlapped`.

`benchmarks/fit_estimates.py` fits them again, and measures what each one gains. It changes them while it runs, so
write `fitted.BARRIER` where you need one, and do not import it by name.
"""

# Memory and threads
L2_BYTE = 1 / 28  # reading one byte from the second-level cache
L3_BYTE = 1 / 14
MEMORY_BYTE = 1 / 5
CACHE_MARGIN = 0.25  # the share of a core's own cache that a kernel cannot count on
L3_MARGIN = 0.5  # the same for the last cache, which cores share
BARRIER = 1500.0  # starting a stage on two threads, and waiting for them
# The next three describe a machine with more than two cores. They are assumed, and have not been fitted to one.
WIDE_BARRIER = 6000.0  # takes the place of `BARRIER`, since some of its cores are far apart
BARRIER_THREAD = 60.0  # on top of that, for each thread that takes part
SHARED_MEMORY_BYTE = 0.03  # reading one byte from the memory that all cores share: 100 GB/s
THREAD_IMBALANCE = 0.02  # overhead with one work item a thread; it falls as the items get more
WIDE_THREAD_IMBALANCE = 0.12  # the same in a pool of more than two, where the slowest of many decides
WORK_ITEM = 20.0  # taking one
STREAM_HIDDEN = 0.5  # for a kernel that goes through its tensors once

# The register tile
LOAD = 1 / 1.8  # one load, when loads are the limit
LOAD_STALL = 0.02  # one load, when they are not
IN_ORDER_LOAD_STALL = 0.06  # the same on a small core, which waits for each
LATENCY_OVERHEAD = 0.1  # of a tile with too few sums to hide the latency of a multiply-add
TALL_TILE_OVERHEAD = 0.06  # for each row beyond 8, in a tile one vector wide: the rows meet in the cache
WIDE_TILE_OVERHEAD = 0.03  # of a tile over twice as wide as tall: the cache cannot deliver its panel faster
SPILLED_ROW_OVERHEAD = 0.01  # for each row whose address does not stay in a register
LOOP_TURN = 0.2  # one turn of the loop over the sum
TILE_START = 10.0

# Products with packed weights
FOREIGN_ROW_BYTE = 1 / 25  # the wait that is not hidden when one of many threads reads rows that others wrote
FIRST_PANEL_BYTE = 1 / 15  # the same for a thread's first panel, which no tile has prefetched
STOLEN_START_HIDDEN = 0.4  # of the wait for a first panel, if threads that wait less can take over single tiles
LATER_SLABS_HIDDEN = 0.6  # of the wait for its slabs after the first, which the tiles of a block prefetch
TILE_ITEM = 60.0  # on top of `WORK_ITEM`: finding the block and the panel of an item that is a single tile
PREFETCH_OVERHEAD = 0.01  # of the prefetch instructions
NEAR_PREFETCH = 0.002  # gained by fetching just ahead where one stream is enough, and lost elsewhere
PANEL_REREAD = 0.3  # the share of a fetch that each tile pays for a panel that outgrows the cache
REREAD_HIDDEN = 0.8  # for operands that the kernel has read before
WEIGHTS_HIDDEN = 0.3  # for the first reading of weights
PREFETCHED_WEIGHTS_HIDDEN = 0.85
FAR_ROWS_BYTE = 1 / 8  # the wait for one byte of large activations in a slow last cache, unless they are prefetched

# Narrow precisions
ROUNDED_VECTOR = 1.2  # making the codes of one vector of a row
MEASURED_VECTOR = 1.6  # on top of that, where the row needs a scale
MEASURED_ROW = 4.0  # finding and storing that scale
SCALED_SUMS = 1.5  # turning one vector of sums into float32
CENTRED_SUMS = 0.5  # on top of that, where rows have zero points
ROUNDED_COPY_PASSES = 4.0  # what rounding a panel at run time costs, in plain copies of it

# Direct convolution
CHANNEL_RUN = 2.0  # a tile finds its rows again for a new block of channels
JOINED_HALVES = 1.5  # adding the two sums of each filter, for one vector of results
PLANAR_PREFETCH = 7.5  # a tile of a planar input starts its prefetches again, for each row of a window
PIXEL_ADDRESS = 8.0  # finding one pixel of a tile that may cross rows of an open width
NEXT_PIXEL_ADDRESS = 1.5  # finding one of a fixed width, from the tile's first. It counts only beside narrow products
STRETCH_ADDRESS = 0.3  # finding that pixel's next stretch of bytes
SHARED_CORE_LOAD = 0.1  # one load beside products of bytes, where two threads may share a core
UNEVEN_CORES = 0.15  # for bytes, on top of `THREAD_IMBALANCE`: a core that is shared may be half as fast
WIDENED_VECTOR = 1.0  # a tile widens one vector of bytes, where no copy has done that
TAP_CHECK = 2.5  # testing whether one tap of one pixel is inside the input
COPY_FETCHES = 2.0  # fetches that one copy costs: it reads and writes
IMAGES_HIDDEN = 0.4  # for images that come from a slow last cache
PREFETCHED_IMAGES_HIDDEN = 0.5  # on top of that
THREAD_WEIGHT_BYTE = 1 / 35  # the wait that prefetching leaves, for each of many threads that read the same weights
COLD_RESULT_BYTE = 1 / 10  # the wait of one of many threads for outputs, residuals and scratch that nothing prefetched
RESULT_PREFETCH = 1.5  # one cache line of those
NEXT_INPUTS_HIDDEN = 0.5  # of the wait for inputs that other cores wrote, if each tile prefetches those of the next
JUST_AHEAD_HIDDEN = 0.2  # of the wait for a first panel, if the first tile prefetches just ahead of its sums
CROWDED_ROW_OVERHEAD = 0.02  # on many threads, for each row from the eighth on, if all rows fall into one cache set

# Direct convolution in a narrow precision
BAND_VECTOR = 1.0  # copying, measuring and rounding one vector of a band, in the first-level cache
BAND_PLANAR_VECTOR = 6.0  # on top of that, if the channels do not lie side by side
BAND_FETCHES = 1.0  # fetches that the copy costs, once it has left that cache
BAND_PIXEL = 1.5  # finding one pixel's length
BAND_LINE = 13.0  # starting one line of the copy

# The matrix unit
MATRIX_OVERHEAD = 0.3  # so that its estimates compare with those of the register tile, which are higher than measured
MATRIX_WORK_ITEM = 320.0  # setting the unit up, and releasing it
MATRIX_TILE = 31.0  # starting one tile
MATRIX_TURN = 2.4  # one piece of a step
MATRIX_STORE = 12.0  # one register of sums
MATRIX_LOAD = 9.0  # one register, from the first-level cache
MATRIX_L2_LOAD = 10.0  # on top of that, from the second
MATRIX_UNALIGNED_LOAD = 30.0  # on top of that, if each of its rows lies in two cache lines
MATRIX_RESULT_TURN = 3.5  # going on with the epilogue, after a piece of a step
MATRIX_RESULT = 0.2  # reading one vector of sums back
MATRIX_RESULT_ROW = 0.6  # finding the place of one pixel's results
MATRIX_PIXEL_ADDRESS = 1.0  # on top of that, if it takes divisions
MATRIX_HALF_LINE = 0.9  # on top of that, if the rest of their cache line is written much later
MATRIX_EPILOGUE_WAIT = 0.025  # overhead for each cycle of an epilogue, since a long one waits for its own results
MATRIX_EPILOGUE_HIDDEN = 0.6
MATRIX_PAUSE = 1 / 54  # the share of that which each cycle of vector work at once loses, after the first 54
MATRIX_RESTART = 4.3  # after a pause that has lost all of it
MATRIX_GATHER_RUN = 0.6  # copying some neighbouring taps of one pixel
MATRIX_GATHER_LINE = 0.8  # on top of that, for each vector
MATRIX_GATHER_BYTE = 0.08  # and for each byte, to fetch the input and the scratch
MATRIX_SCRATCH_BYTE = 0.25  # the first write in a run, after other kernels have pushed the scratch out of the cache
MATRIX_WEIGHT_FETCHES = 2.0  # fetches that weights cost without prefetching: these processors have a slow last cache
MATRIX_FIRST_BAND = 0.5  # the share of the first band's weights that the kernel before has not prefetched
MATRIX_SHARED_BYTE = 0.4  # the wait for activations that another core holds
MATRIX_IMAGE_BYTE = 0.11  # the wait for activations that come from the last cache
MATRIX_SCATTERED_BYTE = 0.28  # on top of that, in bands of one tile
MATRIX_PREFETCHED_IMAGES = 0.35  # the share of that wait which prefetching saves
MATRIX_PREFETCH = 1.6  # one cache line

# Winograd convolution
WINOGRAD_INPUT_PASS = 1.7  # transforming one vector of inputs along one axis
WINOGRAD_INPUT_POINT = 2.0  # finding the address of one point
WINOGRAD_OUTPUT_PASS = 1.4
WINOGRAD_OUTPUT_VECTOR = 0.5  # storing one vector of products
WINOGRAD_PRODUCT_FETCHES = 0.5  # fetches that reading the products back costs
WINOGRAD_PANEL_FETCHES = 0.85  # fetches that each tile pays for a panel that outgrows the cache
WINOGRAD_SCALED_TILE = 12.0  # finding the scales of a register tile, and the pixels that it prefetches
WINOGRAD_IMAGE_FETCHES = 0.6  # what prefetching the images saves, as a share of fetching them
WINOGRAD_PANEL_POINT = 10.0  # starting one point of one tile in a panel. It counts only on many threads
WINOGRAD_PREFETCH_START = 20.0  # starting the prefetches of one register tile; likewise
WINOGRAD_ROUNDING = 0.6  # what rounding a point costs, as a share of a row that has not just been written
WINOGRAD_INPUTS_HIDDEN = 0.7
WINOGRAD_WEIGHTS_HIDDEN = 0.4
SCRATCH_WRITE_FETCHES = 1.5  # fetches that writing transformed inputs costs, also in Strassen's product
SMALL_WINOGRAD_INPUT = 4.0  # making one vector of transformed inputs, where the whole image is transformed at once
SMALL_WINOGRAD_OUTPUT = 4.0  # transforming one vector of products back

# Packed weights
PACKED_LOAD = 0.2  # one load, when loads are not the limit
PACKED_RESCALE = 1.0  # adding one vector of a block's sums to its totals
PACKED_MEMORY_TOTALS_OVERHEAD = 0.007  # for each lane of a vector, of a tile that has no registers for its totals
PACKED_BLOCK = 2.0  # one turn of a tile's loop over the blocks
PACKED_SLAB_MARGIN = 0.5  # what else passes through the cache, as a share of the slab
PACKED_UNPACK = 1.2  # one vector of weights
PACKED_ROUND = 9.0  # one vector of activations

# Strassen's product
STRASSEN_FACTOR = 1.2  # making one vector of a left factor
STRASSEN_PRODUCT = 2.2  # storing one vector of a product, and adding it into the results
STRASSEN_ROW = 6.0  # finding the results' addresses, for one row and panel

# Paired products
PAIRED_OVERHEAD = 0.08  # of a tile that keeps the adders busy too
PAIRED_UNEVEN_OVERHEAD = 0.06  # on top of that, unless each of its rows has the same mix of instructions
PAIRED_VECTOR = 1.2  # on top of scaling one vector of a row: weighing its steps, and multiplying its pairs
PAIRED_ROW = 4.0  # summing those products across lanes
PAIRED_SUMS = 2.0  # starting one vector of sums, and scaling it back

# Strips
STRIP_MOVE = 0.25  # moving one element to the top of the strip
STRIP_MARGIN = 0.5  # what else the layers keep in the cache, as a share of the strip
STRIP_BAND_OVERHEAD = 0.6  # of the time of quantised layers, if one band of theirs fills the second-level cache

# Sliding windows
SLIDING_LOAD = 1 / 1.5
SLIDING_LATENCY = 0.8  # the share of a multiply-add's latency that each tap waits, in a short run
SLIDING_WINDOW_ROW = 2.0  # one turn of the loop over a window's rows
SLIDING_VECTOR = 6.0  # starting one vector of channels
SLIDING_RUN = 12.0  # starting one run of outputs
SLIDING_JUMP = 32.0  # elements that are fetched in vain at each jump in memory
SLIDING_PREFETCHED_JUMP = 8.0  # the same, if the kernel prefetches
SLIDING_PREFETCH_HIDDEN = 0.1  # on top of `STREAM_HIDDEN`
SLIDING_PREFETCH_OVERHEAD = 0.06  # of the prefetch instructions
SLIDING_UNEVEN_OVERHEAD = 0.3  # of the slowest of equal items on many threads, since they mostly wait for memory
CELL_MEMBER = 0.75  # interleaving one pixel into a vector of words
CELL_POSITION = 6.0  # finding the pixels of one cell
CELL_SCRATCH_OVERHEAD = 0.5  # of cells that would fill the second-level cache, and so push the tensors out
CELL_ITEM = 100.0  # starting one work item of a convolution of bytes

# Normalisation and softmax
SOFTMAX_VECTOR = 9.0
NORMALIZE_VECTOR = 2.5
ROW_VECTOR_WAIT = 4.0  # the wait for the last addition, which rows that go together share
ROW_START = 10.0
ROW_TOTAL = 40.0  # reducing across lanes, which they share too
PREFETCHED_ROWS_HIDDEN = 0.3  # on top of `STREAM_HIDDEN`, for rows that come from a slow last cache

# Attention
ATTENTION_SOFTMAX = 10.0  # one vector of scores
ATTENTION_COPY = 1 / 3  # one element of the keys or values
SCATTERED_FOOTPRINT_OVERHEAD = 1.0  # rows that are far apart use only some of the cache's sets
SCATTERED_FETCH_OVERHEAD = 3.0  # and they defeat the prefetcher
ATTENTION_HIDDEN = 0.7
JOINED_PART = 15.0  # adding one part of the keys to the results of a single query
ROUNDED_SOFTMAX = 6.0  # one vector of scores whose powers are rounded to 16 bits
SCALED_SOFTMAX = 3.0  # on top of that, if the precision has scales
SCALED_WEIGHTS = 1.0  # on top of `SOFTMAX_VECTOR`, to scale one vector of sums back to scores
ROUNDED_BLOCK = 100.0  # one block of queries
ROUNDED_PART = 50.0  # one part of the keys, for one vector of queries
ROUNDED_RESULT = 3.0  # clearing, checking and scaling one vector
HEAD_VECTOR = 3.0  # reading and rounding one vector of a query, a key or a value
HEAD_SCALE = 5.0  # finding the scale of one of those

# Automatic schedules. They share the register tile's constants, so that the estimates compare.
AUTO_OVERHEAD = 0.04  # so that a template wins where the estimates are level
AUTO_UNALIGNED_OVERHEAD = 0.35  # of loading under a sliding window, where a vector often lies in two cache lines
AUTO_GATHER_LOADS = 3.0  # for each lane that has an address of its own
AUTO_STRIDED_LOADS = 1.5  # for each lane, if they lie far apart
AUTO_SHUFFLED_LOADS = 1.8  # for each vector, if they lie near enough to be picked from whole vectors
AUTO_STRIDED_STORE = 1.2  # one lane
AUTO_LANE_TOTAL = 4.0  # reducing across lanes
AUTO_LOOP_TURN = 0.3
AUTO_ROW_AXIS = 3.0  # finding a row's position along one more axis
AUTO_WORK_ITEM = 6.0
AUTO_GROUP_REREAD = 0.6  # like `PANEL_REREAD`, for a tile that goes through a group of panels
SWEEP_VECTOR_OVERHEAD = 0.01  # of each vector that a turn of the loop takes
SWEEP_UNUSUAL_ITEM_OVERHEAD = 0.03  # the usual size serves any number of threads, so another must be measured to win

# GPUs. These count one thread's instructions, unless they say otherwise. They have not been fitted to a real GPU.
GPU_LAUNCH = 6000.0  # cycles
GPU_MEMORY_LATENCY = 500.0  # cycles
GPU_MEMORY_BYTE = 1 / 8  # cycles, on one unit
GPU_MEMORY_HIDDEN = 0.8
GPU_MEMORY_ACCESS = 3.0
GPU_SCATTERED_OVERHEAD = 4.0  # of an access, if neighbouring threads read far apart
GPU_LOCAL_ACCESS = 4.0  # for each two elements
GPU_BARRIER = 12.0
GPU_TEAM_STEP = 4.0  # one step in joining a team's results, without its barrier
GPU_UNUSUAL_GROUP_OVERHEAD = 0.01  # so that another size of work-group must be measured to win
GPU_PRODUCT_START = 30.0
GPU_PRODUCT_REREAD = 0.25  # the share of operands that other work-groups read again which the cache has lost
GPU_PARTIAL_SUM = 4.0  # adding one piece of a split product
GPU_DEPTHWISE_START = 20.0
GPU_ROW_ELEMENT = 20.0  # the arithmetic of all three passes
GPU_AUTO_AXIS = 6.0  # finding a thread's position along one axis
GPU_AUTO_STEP = 2.0  # one turn of a reduction's loop
GPU_AUTO_IRREGULAR_ACCESS = 4.0  # an address that is not a pointer and an offset
GPU_ON_CPU_LOAD = 0.2  # the next three are for a driver that runs kernels on a processor's vectors
GPU_ON_CPU_LEAST_STEP = 9.0  # set by the latency of a multiply-add
GPU_ON_CPU_SPILL = 3.0  # for each value that does not fit in the registers
