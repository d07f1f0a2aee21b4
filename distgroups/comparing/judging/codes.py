"""What a comparison can find, in the order in which a step is looked at."""

NOT_COMPARED = "not-compared"
START_DIFFERS = "start-differs"
DATA_DIFFERS = "data-differs"
RANDOM_DIFFERS = "random-differs"
GRADIENT_SCALED = "gradient-scaled"
SAMPLES_REWEIGHTED = "samples-reweighted"
GRADIENT_WRONG = "gradient-wrong"
CLIP_DIFFERS = "clip-differs"
SCHEDULE_DIFFERS = "schedule-differs"
UPDATE_DIFFERS = "update-differs"

CODES = (
    NOT_COMPARED,
    START_DIFFERS,
    DATA_DIFFERS,
    RANDOM_DIFFERS,
    GRADIENT_SCALED,
    SAMPLES_REWEIGHTED,
    GRADIENT_WRONG,
    CLIP_DIFFERS,
    SCHEDULE_DIFFERS,
    UPDATE_DIFFERS,
)
