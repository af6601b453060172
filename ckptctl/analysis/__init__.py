"""Pure: values and the time in, values out."""
