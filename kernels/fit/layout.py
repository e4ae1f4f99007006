"""What the buffers of a fit hold. Importing this does not load Taichi."""

# A photo is one word a pixel: red, green, blue and alpha bytes, with alpha multiplied in. No real
# pixel has colour without alpha, so such a value marks the pixels that a mask hides.
UNKNOWN_PIXEL = 0x00FF00FF

# The loss's `terms`.
BACKGROUND = slice(0, 3)
GAIN = slice(3, 6)  # the photo's exposure, which multiplies the render
WEIGHTS = slice(6, 9)  # of L1, L2 and 1 - SSIM
TERMS_SIZE = 9

# The loss's `totals`: each row is a sum, in parts so that atomics seldom meet.
LOSS = 0  # without the L2 term, whose weight changes, so that steps can be compared
SHORTFALL = slice(1, 4)  # the photo minus the render, by channel
BRIGHTNESS = slice(4, 7)  # the render, by channel
TOTAL_ROWS = 7
TOTAL_PARTS = 64

# A fit's `status`, which the host reads now and then.
SKIPPED = 0  # updates of one splat that were left out, as their gradient was not finite
STALLED = 1  # one more than the step whose lists did not fit; from then on, steps change nothing
ENTRIES = 2  # the most list entries that a step has needed
STATUS_SIZE = 3

NEAREST = 4  # views, itself among them. A view's neighbours are the nearest of its nearest
NEIGHBOURS = NEAREST**2

SSIM_RADIUS = 5
SSIM_SIGMA = 1.5
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2

# A splat's `notes`, stored plane by plane. Adam sees its position, log scales, rotation, opacity
# logit and colour as one vector.
PARAMETERS = 14
MOMENTUM = 0
VARIANCE = PARAMETERS
LOGIT = 2 * PARAMETERS
DISTANCE = LOGIT + 1  # to the nearest camera that faces it; its position's rate follows this
PULL = LOGIT + 2  # the sum over steps of its absolute gradient on the screen
SEEN = LOGIT + 3  # how many steps gave it a gradient
NOTE_PLANES = LOGIT + 4

# Splats are ranked in a histogram. Rank 0 is pruned, 1 is kept, and higher ranks split sooner.
RANKS = 256
RANKS_PER_OCTAVE = 32
