package hoplite;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Parses JSON into maps, lists, strings, doubles and booleans. The JDK has no JSON parser. */
final class Json {
    private static final int MAX_DEPTH = 32;

    private final String text;
    private int position;

    private Json(String text) {
        this.text = text;
    }

    /** Throws {@link IllegalArgumentException} unless the text starts with a JSON object. */
    static Map<?, ?> parseObject(String text) {
        try {
            return new Json(text).readObject(0);
        } catch (IndexOutOfBoundsException error) {
            throw new IllegalArgumentException("The JSON is truncated", error);
        }
    }

    private Object readValue(int depth) {
        if (depth > MAX_DEPTH) {
            throw new IllegalArgumentException("The JSON is nested deeper than " + MAX_DEPTH + " levels");
        }
        return switch (peek()) {
            case '{' -> readObject(depth);
            case '[' -> readArray(depth);
            case '"' -> readString();
            default -> readLiteral();
        };
    }

    private Map<?, ?> readObject(int depth) {
        Map<String, Object> members = new LinkedHashMap<>();
        expect('{');
        while (!consumeIf('}')) {
            if (!members.isEmpty()) {
                expect(',');
            }
            String name = readString();
            expect(':');
            members.put(name, readValue(depth + 1));
        }
        return members;
    }

    private List<?> readArray(int depth) {
        List<Object> values = new ArrayList<>();
        expect('[');
        while (!consumeIf(']')) {
            if (!values.isEmpty()) {
                expect(',');
            }
            values.add(readValue(depth + 1));
        }
        return values;
    }

    private String readString() {
        StringBuilder builder = new StringBuilder();
        expect('"');
        for (char next; (next = text.charAt(position++)) != '"'; ) {
            builder.append(next == '\\' ? readEscape() : next);
        }
        return builder.toString();
    }

    private char readEscape() {
        char escapeCode = text.charAt(position++);
        if (escapeCode == 'u') {
            position += 4;
            return (char) Integer.parseInt(text, position - 4, position, 16);
        }
        return "\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(escapeCode));
    }

    private Object readLiteral() {
        int start = position;
        while (",]} \t\r\n".indexOf(text.charAt(position)) < 0) {
            position++;
        }
        String literal = text.substring(start, position);
        return switch (literal) {
            case "null" -> null;
            case "true", "false" -> Boolean.valueOf(literal);
            default -> Double.valueOf(literal);
        };
    }

    private void expect(char expected) {
        if (!consumeIf(expected)) {
            throw new IllegalArgumentException("Expected " + expected + " in the JSON at index " + position);
        }
    }

    private boolean consumeIf(char expected) {
        if (peek() != expected) {
            return false;
        }
        position++;
        return true;
    }

    private char peek() {
        while (Character.isWhitespace(text.charAt(position))) {
            position++;
        }
        return text.charAt(position);
    }
}
