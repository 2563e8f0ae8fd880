package hoplite;

import java.util.Optional;
import java.util.OptionalDouble;

/**
 * A hoplite's prediction for one image.
 *
 * @param label the name of the class
 * @param confidence the softmax probability of the label; empty if the server withholds scores
 * @param suspicious whether a detector flags the image; empty if the hoplite has none
 * @param suspicion the detector's score; the image is flagged if it is above 0
 * @param release the number of the release that made the prediction
 */
public record Prediction(
        String label, OptionalDouble confidence, Optional<Boolean> suspicious, OptionalDouble suspicion, int release) {}
