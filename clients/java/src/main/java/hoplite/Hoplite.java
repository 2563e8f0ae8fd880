package hoplite;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.Closeable;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.IntFunction;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * A client for one hoplite on an inference server. It is thread-safe.
 *
 * <pre>{@code
 * try (var signs = Hoplite.start("signs")) {
 *     System.out.println(signs.predict(Path.of("stop.png")).label());
 * }
 * }</pre>
 */
public final class Hoplite implements Closeable {
    private static final int MAX_BATCH_IMAGES = 256;
    private static final int MAX_BATCH_BYTES = 32 << 20;
    private static final int MAX_FILE_BYTES = 200 << 20;
    private static final Duration REQUEST_TIMEOUT = Duration.ofMinutes(10);
    private static final Pattern DECODE_ERROR = Pattern.compile("^Cannot read image (\\d+)");

    private final String url;
    private final String token;
    private final LocalServer localServer;
    private final HttpClient http;

    private Hoplite(String name, URI server, String token, LocalServer localServer) {
        this.url = server.toString().replaceFirst("/+$", "") + "/v2/models/" + URLEncoder.encode(name, UTF_8);
        this.token = token;
        this.localServer = localServer;
        // By default HttpClient requests an upgrade to HTTP/2, which the server rejects.
        HttpClient.Builder builder = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1);
        if (localServer != null) {
            builder.proxy(HttpClient.Builder.NO_PROXY);
        }
        this.http = builder.connectTimeout(Duration.ofSeconds(10)).build();
    }

    /**
     * Starts a private server, which pulls the hoplite if it is not installed and keeps it up to date. The executable
     * is {@code HOPLITE_COMMAND}, or {@code hoplite} on the PATH.
     *
     * @param name the name of the hoplite
     * @param options extra arguments for {@code hoplite serve}, such as {@code "--check-every", "never"}
     * @return a client, which stops the server when it is closed
     * @throws HopliteException if the server does not start
     */
    public static Hoplite start(String name, String... options) throws HopliteException {
        List<String> arguments = new ArrayList<>(List.of(options));
        arguments.addAll(List.of("--", name));
        LocalServer server = LocalServer.start(arguments);
        return new Hoplite(name, server.url(), server.token(), server);
    }

    /**
     * Connects to a running server.
     *
     * @param name the name of the hoplite
     * @param server the server's URL, such as {@code http://127.0.0.1:8000}
     * @param token the server's bearer token, or null if it has none
     * @return a client
     * @throws IOException if the server cannot be reached, or does not serve {@code name}
     */
    public static Hoplite connect(String name, URI server, String token) throws IOException {
        Hoplite hoplite = new Hoplite(name, server, token == null ? null : token.strip(), null);
        hoplite.send(hoplite.newRequest("/ready"));
        return hoplite;
    }

    /**
     * {@return the class names, in the order of the model's outputs}
     *
     * @throws IOException if the request fails
     */
    public List<String> classes() throws IOException {
        return ((List<?>) send(newRequest("")).get("classes")).stream().map(String.class::cast).toList();
    }

    /**
     * {@return the prediction for an image file of any size}
     *
     * @param file the image
     * @throws IOException if {@code file} is not an image, or the request fails
     */
    public Prediction predict(Path file) throws IOException {
        return predict(List.of(file)).get(0);
    }

    /**
     * {@return the prediction for an encoded image in memory}
     *
     * @param content the bytes of an image file
     * @throws IOException if {@code content} is not an image, or the request fails
     */
    public Prediction predict(byte[] content) throws IOException {
        return infer(List.of(content), index -> "the image").get(0);
    }

    /**
     * {@return a prediction for each file, in order} The files are sent in batches.
     *
     * @param files the images
     * @throws IOException if one of {@code files} is not an image, or the request fails
     */
    public List<Prediction> predict(List<Path> files) throws IOException {
        List<Prediction> predictions = new ArrayList<>();
        for (var remaining = files.iterator(); remaining.hasNext(); ) {
            List<byte[]> batch = new ArrayList<>();
            for (long byteCount = 0;
                    remaining.hasNext() && batch.size() < MAX_BATCH_IMAGES && byteCount < MAX_BATCH_BYTES; ) {
                batch.add(readImageFile(remaining.next()));
                byteCount += batch.get(batch.size() - 1).length;
            }
            predictions.addAll(infer(batch, index -> files.get(predictions.size() + index).toString()));
        }
        return predictions;
    }

    /** Stops the server, if {@link #start} started it. */
    @Override
    public void close() throws IOException {
        if (localServer != null) {
            localServer.close();
        }
    }

    private static byte[] readImageFile(Path file) throws IOException {
        if (Files.size(file) > MAX_FILE_BYTES) {
            throw new HopliteException("Cannot read " + file + ": it exceeds the limit of "
                    + (MAX_FILE_BYTES >> 20) + " MiB.", 0, null);
        }
        return Files.readAllBytes(file);
    }

    private List<Prediction> infer(List<byte[]> files, IntFunction<String> getImageName) throws IOException {
        InferenceRequest inference = InferenceRequest.of(files);
        try {
            return InferenceRequest.parsePredictions(send(newRequest("/infer")
                    .header("Inference-Header-Content-Length", Integer.toString(inference.jsonLength()))
                    .POST(HttpRequest.BodyPublishers.ofByteArray(inference.body()))));
        } catch (HopliteException error) {
            String message = DECODE_ERROR.matcher(error.getMessage()).replaceFirst(match -> Matcher.quoteReplacement(
                    "Cannot read " + getImageName.apply(Integer.parseInt(match.group(1)) - 1)));
            throw new HopliteException(message, error.status(), error.getCause());
        }
    }

    private HttpRequest.Builder newRequest(String path) {
        HttpRequest.Builder request = HttpRequest.newBuilder(URI.create(url + path)).timeout(REQUEST_TIMEOUT);
        return token == null ? request : request.header("Authorization", "Bearer " + token);
    }

    private Map<?, ?> send(HttpRequest.Builder request) throws IOException {
        HttpResponse<String> response;
        try {
            response = http.send(request.build(), HttpResponse.BodyHandlers.ofString(UTF_8));
        } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
            throw new InterruptedIOException("Interrupted while waiting for " + url);
        } catch (IOException error) {
            throw new HopliteException("Cannot reach " + url + ". Check that the server is running.", 0, error);
        }
        int status = response.statusCode();
        try {
            Map<?, ?> body = Json.parseObject(response.body());
            if (status != 200) {
                String message = body.get("error") instanceof String text ? text : response.body();
                throw new HopliteException(message, status, null);
            }
            return body;
        } catch (IllegalArgumentException parseError) {
            throw new HopliteException(url + " returned status " + status + " with a body that is not JSON. "
                    + "Check that the URL is that of a Hoplite server.", status, parseError);
        }
    }
}
