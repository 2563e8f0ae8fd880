package hoplite;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.OptionalDouble;
import java.util.stream.IntStream;

/** A request of the Open Inference Protocol that holds image files, encoded with the binary tensor extension. */
record InferenceRequest(byte[] body, int jsonLength) {
    static InferenceRequest of(List<byte[]> files) {
        int byteCount = files.stream().mapToInt(file -> Integer.BYTES + file.length).sum();
        byte[] json = ("{\"inputs\":[{\"name\":\"images\",\"datatype\":\"BYTES\",\"shape\":[" + files.size()
                        + "],\"parameters\":{\"binary_data_size\":" + byteCount + "}}]}")
                .getBytes(UTF_8);
        ByteBuffer body = ByteBuffer.allocate(json.length + byteCount).order(ByteOrder.LITTLE_ENDIAN).put(json);
        files.forEach(file -> body.putInt(file.length).put(file));
        return new InferenceRequest(body.array(), json.length);
    }

    static List<Prediction> parsePredictions(Map<?, ?> response) {
        Map<Object, List<?>> outputs = new HashMap<>();
        for (Object output : (List<?>) response.get("outputs")) {
            Map<?, ?> tensor = (Map<?, ?>) output;
            outputs.put(tensor.get("name"), (List<?>) tensor.get("data"));
        }
        int release = Integer.parseInt((String) response.get("model_version"));
        return IntStream.range(0, outputs.get("label").size())
                .mapToObj(index -> new Prediction(
                        (String) outputs.get("label").get(index),
                        getScore(outputs.get("confidence"), index),
                        Optional.ofNullable(outputs.get("suspicious")).map(flags -> (Boolean) flags.get(index)),
                        getScore(outputs.get("suspicion"), index),
                        release))
                .toList();
    }

    private static OptionalDouble getScore(List<?> values, int index) {
        return values != null && values.get(index) instanceof Double score
                ? OptionalDouble.of(score)
                : OptionalDouble.empty();
    }
}
