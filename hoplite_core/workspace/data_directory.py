"""The files of a hoplite's DVC repository, relative to `data/NAME`. Their names are a stored format."""

from pathlib import Path

# Dependencies and outputs of the stages in dvc.yaml.
REQUEST_FILE = Path("request.json")
BACKBONE_FILE = Path("backbone.json")
INGESTED_DIRECTORY = Path("ingested")
DEFAULT_SIZE_FILE = Path("default-size.json")
DATASET_DIRECTORY = Path("dataset")
CLEANING_FILE = Path("cleaning.json")
SPLIT_TABLE_FILE = Path("splits.csv")
CARD_DIRECTORY = Path("card")
CARD_HTML_FILE = "card.html"  # in CARD_DIRECTORY

DECISIONS_FILE = Path("decisions.csv")  # written by the user, so it is not a stage output and DVC does not cache it
# The warm-start weights. DVC does not track them: a new champion must not invalidate the cleaning stage, and weights
# must not be pushed to the data remote.
INITIAL_WEIGHTS_FILE = Path("start.safetensors")
CHAMPION_SPLITS_FILE = Path("champion-splits.csv")  # a link; identifies the images added since the champion trained
# Written by every stage that runs: empty on success, or else the error message. DVC reports only an exit status.
STAGE_ERROR_FILE = Path(".dvc/tmp/outcome")
ENCODING_WARNINGS_FILE = Path(".dvc/tmp/encoding-warnings")  # one per line, from the stages of the last `dvc repro`
# Not a stage dependency, since the first release pins the format that the dataset already has.
PINNED_FORMAT_FILE = Path(".dvc/tmp/pinned-format.json")
