"""The tests of `dy2st.testing` and of its pytest plugin."""
