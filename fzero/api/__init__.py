"""The calls that users make. Each checks its arguments, and joins the packages below."""
