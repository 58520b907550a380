"""What is generated from the manifest model: the CustomResourceDefinition and the manual's page of fields."""
