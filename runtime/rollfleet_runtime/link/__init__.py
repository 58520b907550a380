"""What a gateway and an engine say to each other, and the connection that carries samples between them."""
