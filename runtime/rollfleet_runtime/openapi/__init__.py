"""The OpenAPI document of the gateway, made from its routes and the types that they read and write."""
